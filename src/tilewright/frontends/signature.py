"""Applies the caller's `shapes=` and `params=` to a model's inputs."""

import operator
from collections.abc import Container, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.model import Model
from tilewright.frontends.sequences import Listed
from tilewright.graph.ir import constant
from tilewright.runtime.arguments import check_names, host_value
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
            raise Error(
                f"Input {info.name!r} is of type {info.dtype}, which is not supported. Turn it "
                "into numbers beforehand, and cut that part off the model."
            )
    check_names(shapes, list(declared), "input", "shapes")
    if not isinstance(params, Mapping) or not params.keys() <= {*declared, *graph.constants}:
        check_names(
            params,
            [*declared, *(graph.constants if len(graph.constants) < 9 else ())],
            "input",
            "params",
        )
    defaults = {info.name: info for info in graph.overridable}
    for name in params.keys() - declared.keys():
        array = graph.constants[name]
        declared[name] = defaults.get(name) or TensorInfo(name, array.shape, array.dtype.name)
    bound = {name: deepcopy(host_value(value, declared[name])) for name, value in params.items()}

    # A size's name passes its first value on to the inputs that are given none.
    pinned: dict[str, int] = {}
    tensors = ((name, x.shape) for name, x in bound.items() if isinstance(x, np.ndarray))
    for name, shape in [*shapes.items(), *tensors]:
        sizes = read_shape(name, shape)
        if name in graph.unranked:
            declared[name] = replace(
                declared[name], shape=tuple(f"{name}[{axis}]" for axis in range(len(sizes)))
            )
        declared[name] = _pin(declared[name], sizes, pinned)
    unranked = graph.unranked - {*shapes, *bound}
    if unknown := sorted(name for name in unranked if not declared[name].is_sequence):
        raise Error(f"The model gives no shape for {unknown}. Pass shapes=, or --input-shapes.")
    inputs = tuple(
        replace(
            info, shape=tuple(pinned.get(s, s) if isinstance(s, str) else s for s in info.shape)
        )
        for name, info in declared.items()
        if name not in bound
    )
    constants = {**graph.constants, **bound}
    for name, items in bound.items():
        if isinstance(items, list):
            constants[name] = Listed(declared[name].dtype, tuple(constant(x, name) for x in items))
    overridable = tuple(info for info in graph.overridable if info.name not in bound)
    graph = replace(
        graph, inputs=inputs, constants=constants, unranked=unranked, overridable=overridable
    )
    return replace(model, graph=graph)


def with_defaults_open(model: AnyModel, names: Container[str]) -> AnyModel:
    """Those of its defaults become its last inputs, and the others plain constants."""
    graph = model.graph
    opened = tuple(info for info in graph.overridable if info.name in names)
    constants = {name: array for name, array in graph.constants.items() if name not in names}
    graph = replace(graph, inputs=graph.inputs + opened, constants=constants, overridable=())
    return replace(model, graph=graph)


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


def _pin(info: TensorInfo, sizes: list[int | None], pinned: dict[str, int]) -> TensorInfo:
    pairs = list(zip(info.shape, sizes, strict=False))
    if len(sizes) != len(info.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        given = [-1 if size is None else size for size in sizes]
        raise Error(
            f"The shape {given} does not fit the input {info}. Only sizes that the model leaves "
            "open can be chosen; export it again to change the others."
        )
    for name, size in pairs:
        if isinstance(name, str) and size is not None:
            pinned.setdefault(name, size)
    return replace(info, shape=tuple(name if size is None else size for name, size in pairs))
