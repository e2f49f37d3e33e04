"""Checks the arrays that a caller passes, and brings them to the form that kernels read."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error, did_you_mean
from tilewright.runtime.devices.dlpack import GpuArray, is_on_gpu
from tilewright.runtime.literals import as_array
from tilewright.runtime.memory import Array
from tilewright.runtime.program import MOST_ITEM_RANK, TensorInfo, UnequalSizes
from tilewright.runtime.storage import Stored

Argument = Array | GpuArray
Operand = Argument | Stored
Value = Operand | list[Array] | None  # a tensor, a sequence, or an empty optional


def check_names(given: Any, known: Sequence[str], role: str, argument: str) -> None:
    if not isinstance(given, Mapping):
        raise Error(
            f"{argument} must be a dict keyed by {role} name, not {type(given).__name__}. "
            f"The {role}s are {list(known)}."
        )
    for name in given:
        if name not in known:
            advice = did_you_mean(str(name), known) or f" Its {role}s are {list(known)}."
            raise Error(f"The model has no {role} named {name!r}.{advice}")


def input_arrays(inputs: Mapping[str, Any], expected: Sequence[TensorInfo]) -> list[Value]:
    """A dense array for each expected input, or a list of them, or None."""
    if type(inputs) is dict and len(inputs) == len(expected):
        ready = [x for i in expected if _is_ready(x := inputs.get(i.name), i) and not i.is_sequence]
        if len(ready) == len(expected):  # as in most runs, which then need no other check
            return ready
    check_names(inputs, [info.name for info in expected], "input", "The inputs")
    if missing := [str(i) for i in expected if i.name not in inputs and not i.is_optional]:
        raise Error(f"These inputs are missing: {'; '.join(missing)}.")
    return [
        input_array(inputs[i.name], i) if i.is_plain else host_value(inputs.get(i.name), i)
        for i in expected
    ]


def _is_ready(value: Any, info: TensorInfo) -> bool:
    return (
        type(value) is np.ndarray
        and value.dtype == dtypes.to_numpy(info.dtype)
        and (flags := value.flags).c_contiguous
        and flags.aligned
    )


def host_value(value: Any, info: TensorInfo) -> Array | list[Array] | None:
    if value is None and info.is_optional:
        return None
    if not info.is_sequence:
        return dense_array(value, info)
    if not isinstance(value, list | tuple):
        raise Error(f"Input {info.name!r} is a sequence. Pass a list of {info.dtype} arrays.")
    items = [dense_array(item, info) for item in value]
    if any(item.ndim > MOST_ITEM_RANK for item in items):
        raise Error(f"The tensors in {info.name!r} may have up to {MOST_ITEM_RANK} axes.")
    return items


def input_array(value: Any, info: TensorInfo) -> Argument:
    if isinstance(value, np.ndarray) or not is_on_gpu(value):
        return dense_array(value, info)
    array = GpuArray(value, f"Input {info.name!r}")
    if array.dtype.name != info.dtype:
        raise Error(f"Input {info.name!r} must be {info.dtype}, not {array.dtype}. Convert it.")
    return array


def destination_array(value: Any, name: str) -> Argument:
    title = f"The destination for {name!r}"
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return value
    if is_on_gpu(value) and (array := GpuArray(value, title)).is_writable:
        return array
    raise Error(f"{title} must be a writable NumPy array, or a tensor on the model's GPU.")


def dense_array(value: Any, info: TensorInfo) -> Array:
    array = as_array(value, f"Input {info.name!r}", info.dtype)
    dtype = dtypes.to_numpy(info.dtype)
    if not _has_type(array, info.dtype):
        raise Error(
            f"Input {info.name!r} must be {info.dtype}, not {array.dtype}. "
            f"Convert it, as with NumPy's .astype({info.dtype!r})."
        )
    return array if _is_ready(array, info) else np.array(array, dtype, order="C")


def check_shape(array: Any, info: TensorInfo) -> None:
    pairs = zip(info.shape, array.shape, strict=False)
    is_off = any(isinstance(wanted, int) and wanted != size for wanted, size in pairs)
    if is_off or array.ndim != len(info.shape):
        wanted_shape = ", ".join(map(str, info.shape))
        raise Error(f"{info.name!r} must have shape [{wanted_shape}], not {list(array.shape)}.")


def bind_sizes(arrays: Sequence[Operand], expected: Sequence[TensorInfo]) -> dict[str, int]:
    """The value of each named size, once every shape is checked."""
    sizes: dict[str, int] = {}
    seen = set()  # a decoder's dozens of caches have the same shapes
    for array, info in zip(arrays, expected, strict=True):
        if (pair := (array.shape, info.shape)) in seen or array.shape == info.shape:
            continue
        seen.add(pair)
        check_shape(array, info)
        for name, size in zip(info.shape, array.shape, strict=True):
            if isinstance(name, str) and sizes.setdefault(name, size) != size:
                first = next(other.name for other in expected if name in other.shape)
                raise UnequalSizes(
                    f"The size {name!r} is {sizes[name]} in {first!r} but {size} in {info.name!r}."
                )
    return sizes


def check_destinations(out: Mapping[str, Argument], results: Sequence[TensorInfo]) -> None:
    """`results` have their run-time shapes."""
    for info in results:
        if info.name in out:
            array = out[info.name]
            if array.shape != info.shape or not _has_type(array, info.dtype):
                given = f"{array.dtype}{list(array.shape)}"
                raise Error(f"The destination for {info} is {given}. They must be the same.")


def check_separate(out: Mapping[str, Argument]) -> None:
    for first, second in combinations(out, 2):
        if overlap(out[first], out[second]):
            raise Error(f"The destinations for {first!r} and {second!r} overlap. Separate them.")


def _has_type(array: Argument, dtype: str) -> bool:
    """In either byte order. NumPy is slow to name a type."""
    return array.dtype == dtypes.to_numpy(dtype) or array.dtype.name == dtype


def overlap(first: Operand, second: Operand) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.may_share_memory(first, second) and np.shares_memory(first, second)
    return isinstance(first, GpuArray) and isinstance(second, GpuArray) and first.overlaps(second)


def is_direct_destination(array: Argument, inputs: Sequence[Operand]) -> bool:
    """Whether a workspace may be given the caller's array to write into."""
    if isinstance(array, GpuArray):
        return True
    is_plain = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
    others = (other for other in inputs if isinstance(other, np.ndarray))
    return is_plain and not any(np.may_share_memory(array, other) for other in others)
