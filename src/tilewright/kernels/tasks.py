"""How every template cuts its work into tasks, which are the iterations of a parallel loop.

The number of threads is not known when compiling, and must not change a result. So work is cut as
finely as the largest machines need. That costs small machines little: a thread takes neighbouring
tasks, and templates order them so that neighbours share their data.

Work is counted in cycles of one core, roughly. Any size here may be open, and then each run cuts
its own work.
"""

from typing import NamedTuple

from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Axis

# Four for each of 64 threads, so that the last round leaves few of them idle.
MOST_TASKS = 256
# Less work than this takes longer to hand to another core, with its data, than to do.
LEAST_CYCLES = 2048
# A core fetches a panel for each task, which takes about as long as a tile or two of work on it.
_LEAST_TILES = 4


def wanted_tasks(cycles: Size) -> Size:
    return index.plain(index.maximum(index.minimum(cycles // LEAST_CYCLES, MOST_TASKS), 1))


def even_step(extent: int, most: int, multiple: int = 1) -> int:
    """A multiple of `multiple`, about `most` at most, that cuts `extent` into near-equal parts."""
    units = -(-extent // multiple)
    parts = -(-units // max(1, most // multiple))
    return -(-units // parts) * multiple


def block_size(extent: Size, cycles: Size, *, most: Size, least: int = 1, across: Size = 1) -> Size:
    """The length of near-equal blocks of `extent` that give enough tasks for `cycles` of work.

    Each block makes `across` tasks. `most` is what a cache holds, and `least` what is efficient.
    """
    blocks = index.ceil_divide(wanted_tasks(cycles), index.maximum(across, 1))
    blocks = index.maximum(index.minimum(blocks, extent // least), index.ceil_divide(extent, most))
    size = index.ceil_divide(extent, index.maximum(blocks, 1))
    return index.plain(index.minimum(index.maximum(size, 1), most))


def share(stage: Stage, *loops: Axis, cycles: Size | None = None) -> Axis:
    """Shares neighbouring loops among the threads, and gives the one loop that replaces them.

    If `cycles`, the work of all their iterations, is given, cheap iterations are grouped.
    """
    loop = stage.fuse(*loops)
    if cycles is None or index.of(cycles).low >= index.of(loop.size).high * LEAST_CYCLES:
        stage.parallel(loop)
    elif (count := wanted_tasks(cycles)) != 1:
        task, loop = stage.split(loop, _step(loop.size, count), tail="mask")
        stage.parallel(task)
    return loop


def _step(extent: Size, count: Size) -> Size:
    return index.plain(index.maximum(index.ceil_divide(extent, count), 1))


class TileLoops(NamedTuple):
    """The loops of a product's result: over tasks, and over one task's rows and columns."""

    task: Axis
    panel: Axis  # the innermost loop that chooses the columns
    row: Axis
    column: Axis


def share_panels(
    stage: Stage,
    height: int,
    width: int,
    block_rows: int,
    cycles: Size,
    *,
    is_panel_major: bool = False,
) -> TileLoops:
    """For a product in tiles of `height` by `width`. A task is a slice of a block of rows, in one
    panel of columns. Neighbours share the panel, and then the block unless `is_panel_major`."""
    *batch, row, column = stage.op.axis
    tiles, most = index.ceil_divide(row.size, height), -(-block_rows // height)
    across = index.product([*(axis.size for axis in batch), index.ceil_divide(column.size, width)])
    size = block_size(tiles, cycles, most=most, least=_LEAST_TILES, across=across)
    part, row = stage.split(row, index.product([size, height]))
    slices = block_size(part.size, 0, most=index.plain(index.maximum(most // size, 1)))
    block, part = stage.split(part, slices, tail="mask")
    panel, column = stage.split(column, width)
    tasks = [*batch, *([panel, block] if is_panel_major else [block, panel]), part]
    stage.reorder(*tasks, row, column)
    task = share(stage, *tasks)
    return TileLoops(task, task, row, column)


def share_rows(stage: Stage, height: int, width: int, block_rows: int, cycles: Size) -> TileLoops:
    """The same, but a task is a block of rows in every panel, and can prepare them for itself."""
    *batch, row, column = stage.op.axis
    tiles, most = index.ceil_divide(row.size, height), -(-block_rows // height)
    across = index.product(axis.size for axis in batch)
    size = block_size(tiles, cycles, most=most, across=across)
    block, row = stage.split(row, index.product([size, height]))
    panel, column = stage.split(column, width)
    stage.reorder(*batch, block, panel, row, column)
    return TileLoops(share(stage, *batch, block), panel, row, column)
