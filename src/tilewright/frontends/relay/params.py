"""TVM's .params files, and the tensor records that they and Relay's metadata are made of."""

import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.files import PathLike, reading
from tilewright.runtime.literals import as_array
from tilewright.runtime.memory import Array

_FILE_MAGIC, _TENSOR_MAGIC = 0xF7E58D4F05049CB7, 0xDD5E40F096B4A13F
_TENSOR_HEAD = "<QQiiiBBH"  # magic, 0, device type and number, rank, type code, bits, lanes
_CPU = 1
_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4}
_TYPES = {
    (_TYPE_CODES[name.rstrip("0123456789")], 8 * dtypes.byte_width(name.removeprefix("b"))): name
    for name in dtypes.ORDINARY
    if name != dtypes.BOOL
} | {(_TYPE_CODES["uint"], 1): dtypes.BOOL}
_MOST_RANK = 32


class _Reader:
    def __init__(self, content: Any, title: str) -> None:
        self._content, self._position, self._title = memoryview(content), 0, title
        self.part = "its header"

    @property
    def left(self) -> int:
        return len(self._content) - self._position

    def take(self, count: int) -> memoryview:
        if count > self.left:
            raise Error(
                f"{self._title} is cut off: it ends in {self.part}, after {len(self._content):,} "
                "bytes. Copy or save it again."
            )
        self._position += count
        return self._content[self._position - count : self._position]

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def count(self) -> int:
        return self.numbers("<Q")[0]

    def damaged(self, reason: str) -> Error:
        return Error(f"{self._title} is damaged in {self.part}: {reason}. Copy or save it again.")

    def tensor(self) -> Array:
        magic, _, _, _, rank, code, bits, lanes = self.numbers(_TENSOR_HEAD)
        if magic != _TENSOR_MAGIC or not 0 <= rank <= _MOST_RANK:
            raise self.damaged("that does not start as a tensor does")
        if lanes != 1 or (code, bits) not in _TYPES:
            raise Error(
                f"In {self._title}, {self.part} has an element type that is not supported: code "
                f"{code}, with {lanes} lanes of {bits} bits."
            )
        dtype, (*shape, size) = dtypes.to_numpy(_TYPES[code, bits]), self.numbers(f"<{rank + 1}q")
        if min(shape, default=0) < 0 or size != math.prod(shape) * dtype.itemsize:
            raise self.damaged(f"{size} bytes do not fit {dtype}{shape}")
        try:
            return np.frombuffer(self.take(size), dtype).reshape(shape)
        except ValueError:
            raise self.damaged(f"no tensor can have the shape {shape}") from None


def read_params(path: PathLike) -> dict[str, Array]:
    with reading(path) as file:
        return decode_params(file.read(), str(path))


def decode_params(content: Any, title: str) -> dict[str, Array]:
    """The arrays share the memory of `content`."""
    reader = _Reader(content, title)
    if not struct.pack("<Q", _FILE_MAGIC).startswith(bytes(content[:8])):
        raise Error(f"{title} is not a .params file as relay.save_param_dict writes it.")
    *_, count = reader.numbers("<QQQ")
    reader.part = "its list of names"
    try:
        names = [str(reader.take(reader.count()), "utf-8") for _ in range(count)]
    except UnicodeDecodeError:
        raise reader.damaged("one is not UTF-8 text") from None
    if reader.count() != count or len(set(names)) < count:
        raise reader.damaged("it does not have one name for each tensor")
    arrays = {}
    for name in names:
        reader.part = f"the tensor {name!r}"
        arrays[name] = reader.tensor()
    if reader.left:
        raise reader.damaged(f"{reader.left:,} more bytes follow it")
    return arrays


def decode_tensor(content: bytes, title: str) -> Array:
    reader = _Reader(content, title)
    reader.part = "its data"
    return reader.tensor()


def encode_params(params: Mapping[str, Any]) -> bytes:
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise Error("Parameters are a dict of arrays, keyed by name.")
    names = [struct.pack("<Q", len(name)) + name for name in map(str.encode, params)]
    count = struct.pack("<Q", len(names))
    tensors = (encode_tensor(as_array(x, f"The parameter {n!r}")) for n, x in params.items())
    return b"".join([struct.pack("<QQ", _FILE_MAGIC, 0), count, *names, count, *tensors])


def encode_tensor(array: Array) -> bytes:
    dtype = dtypes.canonical(array.dtype)
    if dtype in dtypes.TINY:
        raise Error(f"TVM's files cannot hold {dtype}. Convert it to {dtypes.working_type(dtype)}.")
    code, bits = next(key for key, name in _TYPES.items() if name == dtype)
    head = struct.pack(_TENSOR_HEAD, _TENSOR_MAGIC, 0, _CPU, 0, array.ndim, code, bits, 1)
    sizes = struct.pack(f"<{array.ndim + 1}q", *array.shape, array.nbytes)
    return head + sizes + array.astype(dtypes.to_numpy(dtype), copy=False).tobytes()
