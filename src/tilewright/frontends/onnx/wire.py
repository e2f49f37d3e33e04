"""Takes the initialisers' bytes out of a serialised model, so that protobuf never copies them.

Parsing a model whole would hold each weight three times: in the file, the message and an array.
"""

from collections.abc import Iterator

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5


def parse_without_weights(content: memoryview) -> tuple[ModelProto, list[memoryview | None]]:
    """The model, and the `raw_data` that each initialiser of its main graph would have."""
    model, weights = ModelProto(), []
    for graph in _merge_all_but(model, content, ModelProto.GRAPH_FIELD_NUMBER):
        for tensor in _merge_all_but(model.graph, graph, GraphProto.INITIALIZER_FIELD_NUMBER):
            initialiser = model.graph.initializer.add()
            found = _merge_all_but(initialiser, tensor, TensorProto.RAW_DATA_FIELD_NUMBER)
            weights.append(found[-1] if found else None)
    return model, weights


def _merge_all_but(
    message: ModelProto | GraphProto | TensorProto, content: memoryview, number: int
) -> list[memoryview]:
    """Gives the payloads of the field with that number."""
    kept, payloads, position = [], [], 0
    for tag, start, payload, end in _fields(content):
        if tag == number << 3 | _DELIMITED:
            kept.append(content[position:start])
            payloads.append(content[payload:end])
            position = end
    message.MergeFromString(b"".join([*kept, content[position:]]))
    return payloads


def _fields(content: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and where it starts, where its payload starts, and where it ends."""
    end = 0
    while (start := end) < len(content):
        tag, payload = _varint(content, start)
        if (kind := tag & 7) == _DELIMITED:
            length, payload = _varint(content, payload)
            end = payload + length
        elif kind == _VARINT:
            _, end = _varint(content, payload)
        else:
            end = payload + {_FIXED_64: 8, _FIXED_32: 4}.get(kind, len(content))
        if end > len(content) or tag >> 3 == 0:
            raise DecodeError("not a field")
        yield tag, start, payload, end


def _varint(content: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(content[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise DecodeError("not a number")
