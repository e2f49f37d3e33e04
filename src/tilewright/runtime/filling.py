"""Makes up the inputs that the user has not given."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any

import numpy as np

from tilewright import console, dtypes
from tilewright.errors import Error
from tilewright.runtime.arguments import check_names
from tilewright.runtime.memory import Array, new_array
from tilewright.runtime.program import TensorInfo

Shapes = Mapping[str, Sequence[int]]

SAMPLE_SIZE = 128


class FillMode(StrEnum):
    RANDOM = "random"
    ZEROS = "zeros"
    ONES = "ones"


def sample_shapes(expected: Sequence[TensorInfo], known: Mapping[str, int]) -> Shapes:
    """An open size that is not `known` is 1 on a first axis, and otherwise `SAMPLE_SIZE`."""
    sizes = dict(known)
    return {
        info.name: [
            size if isinstance(size, int) else sizes.setdefault(size, SAMPLE_SIZE if axis else 1)
            for axis, size in enumerate(info.shape)
        ]
        for info in expected
    }


def with_missing_filled(
    given: Mapping[str, Any], expected: Sequence[TensorInfo], shapes: Shapes, mode: FillMode
) -> dict[str, Any]:
    """An open size comes from `shapes`, or from the other inputs, or else is 1.

    A missing sequence gets one item, and a missing optional stays empty.
    """
    names = [info.name for info in expected]
    check_names(given, names, "input", "The inputs")
    check_names(shapes, names, "input", "--input-shapes")
    known = {**shapes, **{name: x.shape for name, x in given.items() if isinstance(x, np.ndarray)}}
    sizes = {
        label: size
        for info in expected
        for label, size in zip(info.shape, known.get(info.name, ()), strict=False)
        if isinstance(label, str) and size >= 0
    }
    inputs, random = dict(given), np.random.default_rng(0)
    for info in expected:
        own = {axis: size for axis, size in enumerate(known.get(info.name, ())) if size >= 0}
        shape = [
            size if isinstance(size, int) else own.get(axis, sizes.get(size, 1))
            for axis, size in enumerate(info.shape)
        ]
        wanted = shapes.get(info.name, shape)
        if len(wanted) != len(shape) or any(
            a not in (-1, b) for a, b in zip(wanted, shape, strict=True)
        ):
            raise Error(f"--input-shapes gives {list(wanted)}, which does not fit {info} here.")
        if info.name not in inputs and not info.is_optional:
            array = _filled(replace(info, shape=tuple(shape)), mode, random)
            inputs[info.name] = [array] if info.is_sequence else array
        elif inputs.get(info.name) is not None and dtypes.is_foreign(info.dtype):
            inputs[info.name] = _as_declared(given[info.name], info)
    return inputs


def _filled(info: TensorInfo, mode: FillMode, random: np.random.Generator) -> Array:
    array = new_array(list(map(int, info.shape)), info.dtype, f"Input {info.name!r}")
    if mode is not FillMode.RANDOM:
        array[...] = mode is FillMode.ONES
    elif "float" not in info.dtype:
        array[...] = random.integers(0, 2, array.shape)  # valid as an index and as a mask
    else:
        array[...] = random.uniform(-1, 1, array.shape)
    filling = "random values" if mode is FillMode.RANDOM else mode
    console.note(f"Filling the input {info} with {filling}.")
    return array


def _as_declared(array: Array | list[Array], info: TensorInfo) -> Any:
    """An .npz file has no name for ml_dtypes' types. It holds their bytes, or a wider type."""
    if isinstance(array, list):
        return [_as_declared(item, info) for item in array]
    dtype, wide = dtypes.to_numpy(info.dtype), dtypes.working_type(info.dtype)
    if array.dtype.name == f"void{8 * dtype.itemsize}":
        return array.view(dtype)
    if array.dtype != wide:
        return array
    if not np.array_equal((result := array.astype(dtype)).astype(wide), array, equal_nan=True):
        raise Error(f"Input {info.name!r} has values that {dtype} cannot hold. Round them first.")
    return result


def stand_in_weights(expected: Iterable[TensorInfo]) -> dict[str, Array]:
    """Random values on which a network stays finite: a vector may be a variance, so is positive."""
    weights, random = {}, np.random.default_rng(0)
    for info in expected:
        if not info.is_known:
            raise Error(f"{info} has an open size, so it cannot be a weight. Give it a shape.")
        shape = list(map(int, info.shape))
        array = weights[info.name] = new_array(shape, info.dtype, f"The weight {info.name!r}")
        if "float" not in info.dtype:
            array[...] = random.integers(0, 2, shape)
        elif len(shape) < 2:
            array[...] = random.uniform(0.5, 1, shape)
        else:
            array[...] = random.uniform(-1, 1, shape) / math.sqrt(max(math.prod(shape[1:]), 1))
    return weights
