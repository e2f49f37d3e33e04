"""Walks protobuf's wire format, without the `onnx` package, which is slow to load."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

VARINT, _FIXED_64, DELIMITED, _FIXED_32 = 0, 1, 2, 5
# Before this IR version, every initializer had to be listed as an input.
FIRST_WITH_DEFAULTS = 4


def fields(content: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and where it starts, where its payload starts, and where it ends."""
    end = 0
    while (start := end) < len(content):
        tag, payload = varint(content, start)
        if (kind := tag & 7) == DELIMITED:
            length, payload = varint(content, payload)
            end = payload + length
        elif kind == VARINT:
            _, end = varint(content, payload)
        else:
            end = payload + {_FIXED_64: 8, _FIXED_32: 4}.get(kind, len(content))
        if end > len(content) or tag >> 3 == 0:
            raise DecodeError("not a field")
        yield tag, start, payload, end


def varint(content: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(content[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise DecodeError("not a number")
