"""How every template cuts its work into tasks, which are the iterations of a parallel loop.

The number of threads is not known when compiling. So work is cut as finely as the largest machines
need. That costs small machines little: a thread takes neighbouring tasks, and templates order them
so that neighbours share their data. Work is counted in cycles of one core, roughly.
"""

from typing import NamedTuple

from tilewright.loops import index
from tilewright.loops.expr import Expr, Size
from tilewright.loops.stmt import THREADS
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Axis

# The largest machines that the rules provide for.
MOST_THREADS = 64
# Four for each thread, so that the last round leaves few of them idle.
MOST_TASKS = 4 * MOST_THREADS
# Where each task reads all the weights of a layer: two for each of 16 threads.
COSTLY_TASKS = 32
# Less work than this takes longer to hand to another core, with its data, than to do.
LEAST_CYCLES = 2048
# Where each task brings a panel into the level 1 cache anew, that costs about 1% with the first
# number of register tiles and 3% with the second, which is worth paying only if tasks are few.
_FULL_SPEED_TILES, _LEAST_TILES = 8, 4


def wanted_tasks(cycles: Size) -> Size:
    return index.plain(index.maximum(index.minimum(cycles // LEAST_CYCLES, MOST_TASKS), 1))


def even_step(extent: int, most: int, multiple: int = 1) -> int:
    """A multiple of `multiple`, about `most` at most, that cuts `extent` into near-equal parts."""
    units = -(-extent // multiple)
    parts = -(-units // max(1, most // multiple))
    return -(-units // parts) * multiple


def block_size(extent: int, cycles: int, *, most: int, least: int = 1, across: int = 1) -> int:
    """The length of near-equal blocks of `extent` that give enough tasks for `cycles` of work.

    Each block makes `across` tasks. `most` is what a cache holds, and `least` what is efficient.
    """
    for_balance = extent * across // int(index.of(wanted_tasks(cycles)).low)
    return even_step(extent, min(most, max(for_balance, least)))


class Cut(NamedTuple):
    """How a product's rows are cut: into slices of some register tiles, and blocks of slices."""

    tiles: int
    slices: int

    @classmethod
    def of(cls, tiles: int, block_tiles: int, across: int, cycles: int, *, is_free: bool) -> "Cut":
        """`across` counts the panels of the whole batch, and the cache holds `block_tiles`.
        Cutting `is_free` if a task finds its panel just as its neighbour left it."""
        are_few = tiles * across < _FULL_SPEED_TILES * MOST_THREADS * 3 // 4
        least = 1 if is_free else _LEAST_TILES if are_few else _FULL_SPEED_TILES
        size = block_size(tiles, cycles, most=block_tiles, least=least, across=across)
        return cls(size, -(-block_tiles // size))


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


def share_panels(
    stage: Stage,
    rows: Axis,
    panel: Axis,
    cut: Cut,
    height: int = 1,
    *,
    is_panel_major: bool = False,
    may_be_few: bool = False,
) -> tuple[Axis, Axis]:
    """Makes a task of each slice of each block of a product's rows, in each of its panels.

    `rows` counts register tiles, or else rows of which `height` make one. The loops before it are
    the batch. Neighbouring tasks share their panel, and then their block unless `is_panel_major`.
    Gives the loop over tasks, and that over a slice.

    Rows that `may_be_few`, like a text's, wait for the weights. So a slice is no longer than they
    are, or most of the prefetches would be spread over tiles that do not exist.
    """
    batch = stage.leaves[: stage.position(rows, "share_panels")]
    length: Size = cut.tiles * height
    if may_be_few:
        length = index.plain(index.minimum(index.maximum(rows.size, 1), length))
    # Whole tiles are masked, so that the last slice shares its code with the others.
    part, rows = stage.split(rows, length, tail="mask" if height == 1 else "peel")
    blocks = index.maximum(index.ceil_divide(part.size, cut.slices), 1)
    slices = index.plain(index.minimum(_step(part.size, blocks), cut.slices))
    block, part = stage.split(part, slices if cut.slices > 1 else 1, tail="mask")
    loops = [*batch, *([panel, block] if is_panel_major else [block, panel]), part, rows]
    stage.reorder(*loops, *(x for x in stage.leaves if not any(x is loop for loop in loops)))
    return share(stage, *loops[:-1]), rows


def has_share_for_each_thread(tiles: Size, least: int) -> Expr:
    return index.less(THREADS * least - 1, tiles)


def share_rows(stage: Stage, tiles: Axis, least: int, most: int) -> tuple[Axis, Axis]:
    """For tasks that each read all of a product's weights, and so should be few and equal.

    It makes blocks of `least` to `most` tiles, the same number for each of the run's threads.
    Gives the loop over tasks, and that over a block.
    """
    batch = stage.leaves[: stage.position(tiles, "share_rows")]
    blocks = _step(tiles.size, THREADS * most) * THREADS
    size = index.minimum(index.maximum(_step(tiles.size, blocks), min(least, most)), most)
    block, tiles = stage.split(tiles, index.plain(size), tail="mask")
    return share(stage, *batch, block), tiles
