"""The Reduce family, the global pools, and the positions of extremes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axes, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.shapes import squeeze
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.graph.sizes import size_tensor
from tilewright.loops import index
from tilewright.operators import elementwise, movement, reductions

# Each keeps the reduced axes, with size 1.
Reducer = Callable[[Builder, Node, tuple[int, ...]], Node]


def reduce(reducer: str, build: Builder, x: Node, axes: tuple[int, ...]) -> Node:
    return build(reductions.reduce, x, axes=axes, reducer=reducer) if axes else x


total = partial(reduce, "sum")


def mean(build: Builder, x: Node, axes: tuple[int, ...]) -> Node:
    """That of no elements is 0, as in ONNX Runtime. The standard leaves it open."""
    divisor = index.maximum(index.product(x.shape[axis] for axis in axes), 1)
    count = size_tensor(divisor)
    # The mean of narrow integers fits their type even where their sum does not.
    wide = x if dtypes.is_float(x.dtype) or x.dtype == "uint64" else cast(build, x, "int64")
    quotient = build(elementwise.divide, total(build, wide, axes), cast(build, count, wide.dtype))
    return cast(build, quotient, x.dtype)


def _sum_of_squares(build: Builder, x: Node, axes: tuple[int, ...]) -> Node:
    return total(build, build(elementwise.multiply, x, x), axes)


def _l1_norm(build: Builder, x: Node, axes: tuple[int, ...]) -> Node:
    return total(build, build(elementwise.absolute, x), axes)


def _real(build: Builder, x: Node) -> Node:
    return x if dtypes.is_float(x.dtype) else cast(build, x, "float64")


def l2_norm(build: Builder, x: Node, axes: tuple[int, ...]) -> Node:
    squares = _sum_of_squares(build, _real(build, x), axes)
    return cast(build, build(elementwise.sqrt, squares), x.dtype)


def lp_norm(build: Builder, x: Node, axes: tuple[int, ...], p: int) -> Node:
    if p < 1:
        raise Error(f"its p must be at least 1, not {p}")
    if p <= 2:
        return (_l1_norm if p == 1 else l2_norm)(build, x, axes)
    powers = build(elementwise.integer_power, build(elementwise.absolute, x), exponent=p)
    return build(elementwise.power, total(build, powers, axes), 1 / p)


def _log_sum(build: Builder, x: Node, axes: tuple[int, ...]) -> Node:
    return cast(build, build(elementwise.log, total(build, _real(build, x), axes)), x.dtype)


def _log_sum_exp(build: Builder, x: Node, axes: tuple[int, ...]) -> Node:
    """Measured from the maximum, so that exp cannot overflow, unless that is itself infinite."""
    if not axes:
        return x
    peak = reduce("max", build, x, axes)
    if not dtypes.is_float(x.dtype):
        # The maximum stays an integer, since a float may not hold it.
        gaps = build(elementwise.subtract, _real(build, x), _real(build, peak))
        excess = _log_sum(build, build(elementwise.exp, gaps), axes)
        # Towards zero, as a cast of the real result would be.
        floor = build(elementwise.add, peak, cast(build, excess, x.dtype))
        ceiling = cast(build, build(elementwise.ceil, excess), x.dtype)
        ceiling = build(elementwise.add, peak, ceiling)
        whole = build(elementwise.less_equal, 0, floor)
        return build(elementwise.where, whole, floor, ceiling)
    is_finite = build(elementwise.less, build(elementwise.absolute, peak), math.inf)
    shift = build(elementwise.where, is_finite, peak, build.scalar(0, x.dtype))
    powers = build(elementwise.exp, build(elementwise.subtract, x, shift))
    return build(elementwise.add, _log_sum(build, powers, axes), shift)


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": _l1_norm,
    "ReduceL2": l2_norm,
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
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
    # As in ONNX Runtime, a scalar has any axis, such as that which a Squeeze took from it.
    chosen = normal_axes(dict.fromkeys(axes or range(x.rank)), x.rank) if x.rank else ()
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


@converts("GlobalLpPool")
def _global_lp_pool(build: Builder, x: Node, *, p: int = 2) -> Node:
    return lp_norm(build, x, tuple(range(2, x.rank)), p)


def positions_along(build: Builder, x: Node, axis: int) -> Node:
    """0, 1, 2 and so on, shaped to broadcast along one axis of `x`."""
    size = x.shape[axis]
    dtype = "int32" if index.of(size).high < 2**31 else "int64"
    positions = build(movement.positions, size=size, dtype=dtype)
    return build.reshape(positions, (size, *[1] * (x.rank - 1 - axis)))


def position_of_extreme(reducer: str, build: Builder, x: Node, axis: int, is_last: bool) -> Node:
    """By two reductions, which vectorise where one scan would not. NaN is the most extreme."""
    extreme = reduce(reducer, build, x, (axis,))
    return build(reductions.locate, x, extreme, axes=(axis,), reducer="max" if is_last else "min")


def _arg_extreme(
    reducer: str,
    build: Builder,
    x: Node,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Node:
    axis = normal_axis(axis, x.rank)
    build.require(index.less(0, x.shape[axis]), f"an element to choose along axis {axis}")
    found = position_of_extreme(reducer, build, x, axis, bool(select_last_index))
    found = cast(build, found, "int64")
    return found if keepdims else squeeze(build, found, axes=(axis,))


converts("ArgMax")(partial(_arg_extreme, "max"))
converts("ArgMin")(partial(_arg_extreme, "min"))
