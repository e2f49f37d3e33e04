"""The Reduce family."""

from collections.abc import Callable, Sequence
from functools import partial

from tilewright import dtypes
from tilewright.frontends.onnx.builder import Builder, normal_axes
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.shapes import squeeze
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.graph.sizes import tensor_of_sizes
from tilewright.loops import index
from tilewright.operators import elementwise, reductions

# Each keeps the reduced axes, with size 1.
Reducer = Callable[[Builder, Node, tuple[int, ...]], Node]


def reduce(reducer: str, build: Builder, x: Node, axes: tuple[int, ...]) -> Node:
    return build(reductions.reduce, x, axes=axes, reducer=reducer) if axes else x


total = partial(reduce, "sum")


def mean(build: Builder, x: Node, axes: tuple[int, ...]) -> Node:
    count = tensor_of_sizes((index.product(x.shape[axis] for axis in axes),), (), "int64")
    return build(elementwise.divide, total(build, x, axes), cast(build, count, x.dtype))


def _sum_of_squares(build: Builder, x: Node, axes: tuple[int, ...]) -> Node:
    return total(build, build(elementwise.multiply, x, x), axes)


def _l1_norm(build: Builder, x: Node, axes: tuple[int, ...]) -> Node:
    return total(build, build(elementwise.absolute, x), axes)


def l2_norm(build: Builder, x: Node, axes: tuple[int, ...]) -> Node:
    real = x if dtypes.is_float(x.dtype) else cast(build, x, "float64")
    return cast(build, build(elementwise.sqrt, _sum_of_squares(build, real, axes)), x.dtype)


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": _l1_norm,
    "ReduceL2": l2_norm,
    "ReduceMax": partial(reduce, "max"),
    "ReduceMean": mean,
    "ReduceMin": partial(reduce, "min"),
    "ReduceProd": partial(reduce, "prod"),
    "ReduceSum": total,
    "ReduceSumSquare": _sum_of_squares,
}


def _by_attribute(
    reducer: Reducer, build: Builder, x: Node, *, axes: Sequence[int] = (), keepdims: int = 1
) -> Node:
    chosen = normal_axes(dict.fromkeys(axes or range(x.rank)), x.rank)
    result = reducer(build, x, tuple(sorted(chosen)))
    return result if keepdims else squeeze(build, result, axes=chosen)


def _by_input(
    reducer: Reducer,
    build: Builder,
    x: Node,
    axes: Node | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    chosen = () if axes is None or axes.size == 0 else build.integers(axes, "axes")
    if not chosen and noop_with_empty_axes:
        return reducer(build, x, ())
    return _by_attribute(reducer, build, x, axes=chosen, keepdims=keepdims)


for _name, _reducer in _REDUCERS.items():
    converts(_name)(partial(_by_attribute, _reducer))
    converts(_name, since=13 if _name == "ReduceSum" else 18)(partial(_by_input, _reducer))


@converts("GlobalAveragePool")
def _global_average_pool(build: Builder, x: Node) -> Node:
    return mean(build, x, tuple(range(2, x.rank)))


@converts("GlobalMaxPool")
def _global_max_pool(build: Builder, x: Node) -> Node:
    return reduce("max", build, x, tuple(range(2, x.rank)))
