"""Calls of Python from generated code: of a registered function, or of a back end's `run`.

The command's second word is the address of JSON: the name, whether that is a back end's, and the
kind of each argument. Then a number takes one word, and an array its address, its shape and its
strides. The function's result, an integer or None, replaces the first word.
"""

import ctypes
import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error, did_you_mean
from tilewright.plugins import backend_named
from tilewright.runtime.memory import Array

FUNCTIONS: dict[str, Callable[..., object]] = {}


def function_named(name: str) -> Callable[..., object]:
    if name not in FUNCTIONS:
        advice = did_you_mean(name, FUNCTIONS) or " Add one with register_func."
        raise Error(f"No Python function is registered as {name!r}.{advice}")
    return FUNCTIONS[name]


def call(address: int, count: int) -> None:
    command = (ctypes.c_int64 * count).from_address(address)
    name, is_backend, kinds = _parsed(ctypes.string_at(command[1]))
    words = iter(command[2:])
    function = backend_named(name).run if is_backend else function_named(name)
    result = function(*(_argument(words, *kind) for kind in kinds))
    command[0] = int(result) if isinstance(result, Integral) else 0


_parsed = lru_cache(maxsize=256)(json.loads)


def _argument(words: Iterator[int], kind: str, *details: Any) -> object:
    if kind == "text":
        return details[0]
    if kind == "array":
        return _array(words, *details)
    word = np.int64(next(words))
    return bool(word) if details[0] == dtypes.BOOL else word.view(details[0]).item()


def _array(words: Iterator[int], dtype: str, rank: int, is_writable: bool) -> Array:
    """A view of the kernel's own memory, which lasts only as long as the call."""
    start, shape, width = next(words), list(islice(words, rank)), dtypes.byte_width(dtype)
    strides = [stride * width for stride in islice(words, rank)]
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory: Any = (ctypes.c_uint8 * (0 if 0 in shape else reach + width)).from_address(start)
    array: Array = np.ndarray(shape, dtypes.to_numpy(dtype), memory, strides=strides)
    array.flags.writeable = is_writable
    return array
