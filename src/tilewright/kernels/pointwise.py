"""The schedule for a stage whose elements are independent and of about equal cost."""

from collections.abc import Callable, Iterable

from tilewright.dtypes import INDEX
from tilewright.kernels.tasks import LEAST_CYCLES, share
from tilewright.kernels.typical import value_at
from tilewright.loops import index
from tilewright.loops.expr import Expr, Load, Size
from tilewright.loops.memory import CACHE_LINE
from tilewright.schedule.stage import Stage
from tilewright.target import Machine
from tilewright.tensors.tensor import Axis, Operation

# What a core reads and writes in a cycle, beyond its level 1 cache.
_ELEMENTS_PER_CYCLE = 2
TASK_ELEMENTS = LEAST_CYCLES * _ELEMENTS_PER_CYCLE
# Rows may lie a power of two apart, and then the level 1 cache holds a line of only so many.
_TRANSPOSED_RUN = 8
_LINE_ELEMENTS = CACHE_LINE // 4
# Vectors that are written out together work out a position from data once for all of them.
_LOOKED_UP_VECTORS = 8


def is_at_most(size: Size, limit: int) -> bool:
    return index.of(size).high <= limit


def streaming_cycles(sizes: Iterable[Size]) -> Size:
    """For one pass over a tensor of these sizes."""
    return index.plain(index.product(sizes) // _ELEMENTS_PER_CYCLE)


def schedule_pointwise(stage: Stage, machine: Machine, expand: Callable[[Expr], Expr]) -> None:
    """Vectorise the longest run that memory has in order, and share the rest among threads."""
    op = stage.op
    assert op.body is not None
    axes = [axis for axis in op.axis if axis.size != 1]
    if not axes:
        return
    stage.reorder(*[axis for axis in op.axis if axis.size == 1], *axes, *op.reduce_axis)
    indices = [op.tensor.offset(op.axis), *indices_in(expand(op.body))]
    lanes = machine.lanes(op.tensor.dtype)
    run = last_run(axes, indices)
    del axes[-len(run) :]
    if axes and is_at_most(index.product(axis.size for axis in run), lanes // 4):
        # Too short for a vector, as with the three channels of an image.
        axes, run = [*axes[:-1], *run], [axes[-1]]
        stage.reorder(*axes, *run)
    across = [axis for axis in axes if any(_is_transposed(i, axis, run[-1]) for i in indices)]
    is_looked_up = any(i.buffers and index.stride_of(i, run[-1]) == 1 for i in indices)
    inner = stage.fuse(*run)
    if across and not is_at_most(inner.size, _TRANSPOSED_RUN):
        axes, inner = _tile_transpose(stage, axes, across[-1], inner)
    elif not is_at_most(inner.size, most := _task_results(op)):
        tasks, inner = stage.split(inner, most)
        axes.append(tasks)
    if op.reduce_axis:
        vectors, inner = stage.split(inner, lanes)
        stage.reorder(vectors, *op.reduce_axis, inner)
    elif is_looked_up and not is_at_most(inner.size, width := _LOOKED_UP_VECTORS * lanes):
        _, inner = stage.split(inner, width)
    stage.vectorize(inner)
    if axes:
        share(stage, *axes, cycles=streaming_cycles(a.size for a in (*op.axis, *op.reduce_axis)))


def _tile_transpose(
    stage: Stage, axes: list[Axis], across: Axis, run: Axis
) -> tuple[list[Axis], Axis]:
    """The cache lines that one short run touches are used up before the next run begins.

    Gives the loops over tasks, and the run.
    """
    blocks, line = stage.split(across, _LINE_ELEMENTS)
    strips, run = stage.split(run, _TRANSPOSED_RUN)
    parts, strips = stage.split(strips, TASK_ELEMENTS // (_LINE_ELEMENTS * _TRANSPOSED_RUN))
    tasks = [*(axis for axis in axes if axis is not across), blocks, parts]
    stage.reorder(*tasks, strips, line, run)
    return tasks, run


def _task_results(op: Operation) -> int:
    """A power of two, so that it holds whole vectors, and at least a cache line of them."""
    terms = value_at(index.product(axis.size for axis in op.reduce_axis), {})
    return max(TASK_ELEMENTS >> (terms - 1).bit_length(), CACHE_LINE)


def last_run(axes: list[Axis], indices: list[Expr]) -> list[Axis]:
    """As many of the last axes as leave all the indices linear when they are fused."""
    *outer, last = axes
    run = [last]
    while outer and all(_continues(position, outer[-1], run[0]) for position in indices):
        run.insert(0, outer.pop())
    return run


def indices_in(formula: Expr) -> list[Expr]:
    """The flat position of each load, and every other index that the formula uses."""
    found, seen, pending = [], set(), [formula]
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        if isinstance(value, Load):
            found.append(value.buffer.offset(value.operands))
        elif value.dtype == INDEX:
            found.append(value)
        else:
            pending += value.operands
    return found


def _is_transposed(position: Expr, outer: Axis, inner: Axis) -> bool:
    """Whether memory is in order along `outer`, and far from it along `inner`."""
    stride = index.stride_of(position, inner)
    return (
        bool(index.stride_of(position, outer) == 1)
        and stride is not None
        and not is_at_most(stride, 2)
    )


def _continues(position: Expr, outer: Axis, inner: Axis) -> bool:
    """Whether `position` is linear in the fusion of two axes."""
    outer_stride, inner_stride = index.stride_of(position, outer), index.stride_of(position, inner)
    if outer_stride is None or inner_stride is None:
        return False
    return bool(outer_stride == index.product([inner_stride, inner.size]))
