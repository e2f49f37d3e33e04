"""Element types under their three names: ONNX's number, ONNX Runtime's word and NumPy's."""

from functools import cache
from numbers import Integral
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.ort.errors import WrongUse

# In the order of their numbers.
_WORDS = (
    "undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool",
    "float16", "double", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn",
    "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4", "float4e2m1", "float8e8m0",
    "uint2", "int2",
)  # fmt: skip
_SPELLINGS = {
    "float": "float32",
    "double": "float64",
    "float8e4m3fn": "float8_e4m3fn",
    "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2",
    "float8e5m2fnuz": "float8_e5m2fnuz",
    "float4e2m1": "float4_e2m1fn",
    "float8e8m0": "float8_e8m0fnu",
}
_DTYPES = {number: _SPELLINGS.get(word, word) for number, word in enumerate(_WORDS)}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items() if dtype in dtypes.STORABLE}


def word(number: int) -> str:
    return _WORDS[number if 0 <= number < len(_WORDS) else 0]


def tensor_type(dtype: str) -> str:
    return f"tensor({word(_NUMBERS.get(dtype, 0))})"


def number_of(dtype: np.dtype[Any]) -> int:
    return _NUMBERS[dtype.name]


@cache  # a decoder binds dozens of tensors for each token
def numpy_type(element_type: Any) -> np.dtype[Any]:
    """From ONNX's number, or from anything that NumPy takes for a type."""
    if isinstance(element_type, Integral):
        name = _DTYPES.get(int(element_type), str(element_type))
    else:
        name = np.dtype(element_type).name
    if name not in _NUMBERS:
        choices = ", ".join(dtypes.ORDINARY)
        raise WrongUse(f"The element type {name} is not supported. Use one of {choices}.")
    return dtypes.to_numpy(name)


def dtype_of(type_name: str) -> str:
    """Of the elements in a type such as "seq(tensor(float))"."""
    innermost = type_name.rpartition("(")[2].rstrip(")")
    return _SPELLINGS.get(innermost, innermost)
