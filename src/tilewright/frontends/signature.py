"""Applies the caller's `shapes=` and `params=` to a model's inputs."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.model import Model
from tilewright.runtime.arguments import check_names, dense_array
from tilewright.runtime.program import TensorInfo

AnyModel = TypeVar("AnyModel", bound=Model)


def bind_inputs(
    model: AnyModel, shapes: Mapping[str, Sequence[int]] | None, params: Mapping[str, Any] | None
) -> AnyModel:
    graph = model.graph
    shapes, params = {} if shapes is None else shapes, {} if params is None else params
    declared = {info.name: info for info in graph.inputs}
    for info in graph.inputs:
        if info.dtype not in dtypes.STORABLE:
            raise Error(f"Input {info.name!r} is of type {info.dtype}, which is not supported.")
    check_names(shapes, list(declared), "input", "shapes")
    if not isinstance(params, Mapping) or not params.keys() <= {*declared, *graph.constants}:
        check_names(
            params,
            [*declared, *(graph.constants if len(graph.constants) < 9 else ())],
            "input",
            "params",
        )
    for name in params.keys() - declared.keys():
        declared[name] = TensorInfo(
            name, graph.constants[name].shape, graph.constants[name].dtype.name
        )
    bound = {name: dense_array(value, declared[name]).copy() for name, value in params.items()}

    pinned: dict[str, int] = {}
    for name, shape in [*shapes.items(), *((name, array.shape) for name, array in bound.items())]:
        sizes = read_shape(name, shape)
        if name in graph.unranked:
            declared[name] = replace(
                declared[name], shape=tuple(f"{name}[{axis}]" for axis in range(len(sizes)))
            )
        _pin(declared[name], sizes, pinned)
    if unknown := sorted(graph.unranked - {*shapes, *bound}):
        raise Error(f"The model gives no shape for {unknown}. Pass shapes=, or --input-shapes.")
    inputs = tuple(
        replace(
            info, shape=tuple(pinned.get(s, s) if isinstance(s, str) else s for s in info.shape)
        )
        for name, info in declared.items()
        if name not in bound
    )
    constants = {**graph.constants, **bound}
    return replace(
        model, graph=replace(graph, inputs=inputs, constants=constants, unranked=frozenset())
    )


def read_shape(name: str, shape: Any) -> list[int | None]:
    """None stands for a size that stays open."""
    try:
        sizes = [-1 if size is None else operator.index(size) for size in shape]
    except TypeError:
        raise Error(f"The shape of {name!r} must be a tuple of integers, not {shape!r}.") from None
    if any(size < -1 for size in sizes):
        raise Error(
            f"The shape {sizes} of {name!r} has a negative size. Only -1, for open, may be."
        )
    return [None if size == -1 else size for size in sizes]


def _pin(info: TensorInfo, sizes: list[int | None], pinned: dict[str, int]) -> None:
    pairs = list(zip(info.shape, sizes, strict=False))
    if len(sizes) != len(info.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        given = [-1 if size is None else size for size in sizes]
        raise Error(
            f"The shape {given} does not fit the input {info}. Only sizes that the model leaves "
            "open can be chosen; export it again to change the others."
        )
    for name, size in pairs:
        if isinstance(name, str) and size is not None and pinned.setdefault(name, size) != size:
            raise Error(
                f"The size {name!r} is given as {pinned[name]}, but as {size} in {info.name!r}."
            )
