"""Convolution and pooling, in any layout."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.reductions import mean, reduce
from tilewright.frontends.relay.converters.layouts import relayout, shape_in, standard_layout
from tilewright.frontends.relay.registry import Integers, Weight, converts, like_onnx
from tilewright.graph.ir import Node, constant
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import elementwise, movement
from tilewright.operators.operator import replace_at

Reducer = Callable[[Builder, Node, tuple[int, ...]], Node]
_peak: Reducer = partial(reduce, "max")
_SWAPPED = str.maketrans("IO", "OI")


def per_axis(values: Integers, rank: int, role: str) -> tuple[int, ...]:
    if len(values) not in (1, rank):
        raise Error(f"its {role} must have {rank} values, not {len(values)}")
    return tuple(values) * (rank // len(values))


def _pads(padding: Integers, rank: int) -> tuple[int, ...]:
    """The amounts before each axis, and then those after."""
    return tuple(padding) if len(padding) == 2 * rank else per_axis(padding, rank, "padding") * 2


def widened(build: Builder, out_dtype: str, *tensors: Node) -> list[Node]:
    """In the type that their products are summed in."""
    dtype = out_dtype or tensors[0].dtype
    return [cast(build, x, "float32" if dtype in dtypes.HALVES else dtype) for x in tensors]


def _filters(
    build: Builder,
    weight: Weight,
    layout: str,
    sizes: dict[str, Size | None],
    kernel_size: Integers | None,
    x: Node,
) -> Node:
    """With its first two axes in the order of `sizes`, which has what those should be."""
    rank = x.rank - 2
    window = kernel_size and per_axis(kernel_size, rank, "kernel_size")
    standard = standard_layout(rank, "".join(sizes))
    known = [size for size in (*sizes.values(), *(window or ())) if size is not None]
    is_known = len(known) == x.rank
    shape = shape_in(layout, dict(zip(standard, known, strict=True))) if is_known else None
    filters = relayout(build, weight(shape, x.dtype), layout, standard)
    if window and window != filters.shape[2:]:
        raise Error(f"kernel_size={list(window)} does not fit its weights")
    return filters


def _finished(build: Builder, result: Node, channels: int | None, layout: str) -> Node:
    if channels is not None and channels != result.shape[1]:
        raise Error(f"channels={channels} does not fit its weights")
    return relayout(build, result, standard_layout(result.rank - 2), layout)


def _check_groups(groups: int) -> None:
    if groups < 1:
        raise Error(f"groups={groups} must be positive")


def _define_convolutions(rank: int) -> None:
    plain, ones, zeros = standard_layout(rank), (1,) * rank, (0,) * rank

    @converts(f"nn.conv{rank}d")
    def convolution(
        build: Builder,
        data: Node,
        weight: Weight,
        *,
        strides: Integers = ones,
        padding: Integers = zeros,
        dilation: Integers = ones,
        groups: int = 1,
        channels: int | None = None,
        kernel_size: Integers | None = None,
        data_layout: str = plain,
        kernel_layout: str = standard_layout(rank, "OI"),
        out_layout: str = "",
        out_dtype: str = "",
    ) -> Node:
        _check_groups(groups)
        x = relayout(build, data, data_layout, plain)
        sizes = {"O": channels, "I": index.plain(x.shape[1] // groups)}
        filters = _filters(build, weight, kernel_layout, sizes, kernel_size, x)
        if groups > 1 and groups == x.shape[1] == filters.shape[0]:
            # Depthwise weights may be written as (channels, multiplier).
            outputs = index.product(filters.shape[:2])
            filters = build.reshape(filters, (outputs, 1, *filters.shape[2:]))
        result = like_onnx(
            "Conv",
            build,
            *widened(build, out_dtype, x, filters),
            strides=per_axis(strides, rank, "strides"),
            pads=_pads(padding, rank),
            dilations=per_axis(dilation, rank, "dilation"),
            group=groups,
        )
        return _finished(build, result, channels, out_layout or data_layout)

    @converts(f"nn.conv{rank}d_transpose")
    def transposed_convolution(
        build: Builder,
        data: Node,
        weight: Weight,
        *,
        strides: Integers = ones,
        padding: Integers = zeros,
        dilation: Integers = ones,
        groups: int = 1,
        channels: int | None = None,
        kernel_size: Integers | None = None,
        data_layout: str = plain,
        kernel_layout: str = standard_layout(rank, "IO"),
        out_layout: str = "",
        output_padding: Integers = zeros,
        out_dtype: str = "",
    ) -> Node:
        _check_groups(groups)
        x = relayout(build, data, data_layout, plain)
        sizes = {"I": x.shape[1], "O": channels and channels // groups}
        filters = _filters(build, weight, kernel_layout, sizes, kernel_size, x)
        # Until TVM 0.8, O stood for the input's channels here, and I for the output's.
        if filters.shape[0] != x.shape[1]:
            filters = _filters(build, weight, kernel_layout.translate(_SWAPPED), sizes, None, x)
        elif filters.shape[1] == x.shape[1] != 1 and kernel_layout in (f"OI{plain[2:]}", "HWIO"):
            raise Error(
                f"releases of TVM disagree on what kernel_layout={kernel_layout!r} means. Give the "
                f"weights as (input channels, output channels, ...), with 'IO{plain[2:]}'"
            )
        result = like_onnx(
            "ConvTranspose",
            build,
            *widened(build, out_dtype, x, filters),
            strides=per_axis(strides, rank, "strides"),
            pads=_pads(padding, rank),
            dilations=per_axis(dilation, rank, "dilation"),
            output_padding=per_axis(output_padding, rank, "output_padding"),
            group=groups,
        )
        return _finished(build, result, channels, out_layout or data_layout)


def _pool(
    build: Builder,
    x: Node,
    pool_size: Integers,
    strides: Integers,
    dilation: Integers,
    padding: Integers,
    ceil_mode: bool,
    counts_padding: bool | None,
) -> Node:
    """`counts_padding` is None for the maximum."""
    rank = x.rank - 2
    window, steps = per_axis(pool_size, rank, "pool_size"), per_axis(strides, rank, "strides")
    gaps, pads = per_axis(dilation, rank, "dilation"), _pads(padding, rank)
    settings = {"kernel_shape": window, "strides": steps, "dilations": gaps, "pads": pads}
    if counts_padding is None:
        result = like_onnx("MaxPool", build, x, ceil_mode=ceil_mode, **settings)
    else:
        wide = x if dtypes.is_float(x.dtype) else cast(build, x, "int64")
        result = like_onnx(
            "AveragePool",
            build,
            wide,
            ceil_mode=ceil_mode,
            count_include_pad=counts_padding,
            **settings,
        )
        result = cast(build, result, x.dtype)
    # Unlike ONNX, TVM keeps a last window that starts in the padding.
    extra: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for axis in range(rank) if ceil_mode else ():
        slack = x.shape[2 + axis] + sum(pads[axis::rank]) - (window[axis] - 1) * gaps[axis] - 1
        size = index.ceil_divide(index.plain(slack), steps[axis]) + 1
        extra[2 + axis] = (0, index.plain(size - result.shape[2 + axis]))
    if all(after == 0 for _, after in extra):
        return result
    fill = dtypes.finite_range(x.dtype)[0] if counts_padding is None else 0
    return build(movement.pad, result, padding=tuple(extra), fill=fill)


def _adaptive(build: Builder, x: Node, axis: int, count: int, is_mean: bool) -> Node:
    """Bin i runs from floor(i * size / count) to ceil((i + 1) * size / count)."""
    size = build.fixed(x.shape[axis], "spatial size")
    if count < 1 or size < 1:
        raise Error("its sizes must be positive")
    edges = np.arange(count + 1)[:, None] * size
    starts, stops = edges[:-1] // count, -(-edges[1:] // count)
    positions = starts + np.arange((stops - starts).max())
    bins = build(movement.gather, x, constant(np.minimum(positions, stops - 1)), axis=axis)
    trailing = (1,) * (x.rank - 1 - axis)
    if is_mean:
        is_inside = constant((positions < stops).reshape(*positions.shape, *trailing))
        totals = reduce("sum", build, build(elementwise.where, is_inside, bins, 0), (axis + 1,))
        lengths = constant((stops - starts).reshape(count, 1, *trailing).astype(x.dtype))
        bins = build(elementwise.divide, totals, lengths)
    else:
        bins = _peak(build, bins, (axis + 1,))
    return build.reshape(bins, replace_at(x.shape, axis, count))


def _define_pools(rank: int) -> None:
    plain, ones, zeros = standard_layout(rank), (1,) * rank, (0,) * rank

    @converts(f"nn.max_pool{rank}d")
    def max_pool(
        build: Builder,
        data: Node,
        *,
        pool_size: Integers,
        strides: Integers = ones,
        dilation: Integers = ones,
        padding: Integers = zeros,
        layout: str = plain,
        out_layout: str = "",
        ceil_mode: bool = False,
    ) -> Node:
        x = relayout(build, data, layout, plain)
        result = _pool(build, x, pool_size, strides, dilation, padding, ceil_mode, None)
        return relayout(build, result, plain, out_layout or layout)

    @converts(f"nn.avg_pool{rank}d")
    def average_pool(
        build: Builder,
        data: Node,
        *,
        pool_size: Integers,
        strides: Integers = ones,
        dilation: Integers = ones,
        padding: Integers = zeros,
        layout: str = plain,
        out_layout: str = "",
        ceil_mode: bool = False,
        count_include_pad: bool = False,
    ) -> Node:
        x = relayout(build, data, layout, plain)
        result = _pool(
            build, x, pool_size, strides, dilation, padding, ceil_mode, count_include_pad
        )
        return relayout(build, result, plain, out_layout or layout)

    def adaptive_pool(
        reducer: Reducer,
        build: Builder,
        data: Node,
        *,
        output_size: Integers | None = None,
        layout: str = plain,
        out_layout: str = "",
    ) -> Node:
        x = relayout(build, data, layout, plain)
        counts = per_axis(output_size, rank, "output_size") if output_size else ()
        if counts == ones:
            x = reducer(build, x, tuple(range(2, x.rank)))
        for axis, count in enumerate(counts, start=2):
            if x.shape[axis] != count:
                x = _adaptive(build, x, axis, count, reducer is mean)
        return relayout(build, x, plain, out_layout or layout)

    def global_pool(
        reducer: Reducer, build: Builder, data: Node, *, layout: str = plain, out_layout: str = ""
    ) -> Node:
        return adaptive_pool(
            reducer, build, data, output_size=ones, layout=layout, out_layout=out_layout
        )

    for kind, reducer in (("avg", mean), ("max", _peak)):
        converts(f"nn.adaptive_{kind}_pool{rank}d")(partial(adaptive_pool, reducer))
        converts(f"nn.global_{kind}_pool{rank}d")(partial(global_pool, reducer))


for _rank in (1, 2, 3):
    _define_convolutions(_rank)
    _define_pools(_rank)
