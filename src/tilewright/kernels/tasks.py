"""How every template cuts its work into tasks, which are the iterations of a parallel loop.

The number of threads is not known when compiling, and must not change a result. So work is cut as
finely as the largest machines need. That costs small machines little: a thread takes neighbouring
tasks, and templates order them so that neighbours share their data.

Work is counted in cycles of one core, roughly. Any size here may be open, and then each run cuts
its own work.
"""

from typing import NamedTuple

from tilewright.loops import index
from tilewright.loops.expr import Expr, Size
from tilewright.loops.stmt import THREADS
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Axis

# Four for each of 64 threads, so that the last round leaves few of them idle.
MOST_TASKS = 256
# Where each task repeats some work, such as reading all weights, two for each of 16 threads.
COSTLY_TASKS = 32
# Less work than this takes longer to hand to another core, with its data, than to do.
LEAST_CYCLES = 2048
# Each task of a product brings its panel into the level 1 cache. That costs about 1% with the first
# number of register tiles and 3% with the second, which is worth paying only if tasks are few.
_FULL_SPEED_TILES, _LEAST_TILES, _FEW_TASKS = 8, 4, 48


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
    def of(cls, tiles: int, block_tiles: int, across: int, cycles: int) -> "Cut":
        """`across` counts the panels of the whole batch. The cache holds `block_tiles`."""
        least = (
            _FULL_SPEED_TILES if tiles * across >= _FEW_TASKS * _FULL_SPEED_TILES else _LEAST_TILES
        )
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
) -> tuple[Axis, Axis]:
    """Makes a task of each slice of each block of a product's rows, in each of its panels.

    `rows` counts register tiles, or else rows of which `height` make one. The loops before it are
    the batch. Neighbouring tasks share their panel, and then their block unless `is_panel_major`.
    Gives the loop over tasks, and that over a slice.
    """
    batch = stage.leaves[: stage.position(rows, "share_panels")]
    # Whole tiles are masked, so that the last slice shares its code with the others.
    part, rows = stage.split(rows, cut.tiles * height, tail="mask" if height == 1 else "peel")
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
