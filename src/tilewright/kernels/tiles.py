"""The register-tiled product behind matmul and convolution.

Weights are packed in panels, each `columns` wide and contiguous. The innermost loop keeps a tile
of `rows` by `columns` sums in vector registers. Each step loads one row of the panel and
multiplies it by one broadcast element of each of the tile's input rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.hardware.processors import VectorUnit
from tilewright.kernels.multiplier import Multiplier
from tilewright.kernels.pointwise import is_at_most
from tilewright.kernels.tasks import even_step
from tilewright.kernels.workload import Traits, Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Call, Expr, Shape, Size
from tilewright.loops.memory import CACHE_WAY_BYTES
from tilewright.loops.rewrite import subexpressions
from tilewright.operators.windows import convolution
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.target import Machine
from tilewright.tensors.tensor import Axis, Tensor, compute

# Vector multiply-adds that a core can do while one vector of weights arrives from memory.
STEPS_PER_WEIGHT = 20
# Each row of a tile takes a general register for its address.
_MOST_ROWS, _MOST_TRIED_ROWS = 12, 14
# Even one row has enough sums with this many vectors.
_MOST_VECTORS = 8
# What the division costs that finds a pixel's row.
_ADDRESS_CYCLES = 25
# A part of a panel this deep stays in the level 1 cache.
DEPTH_STEP = 128
_LONG_FUNCTIONS = ("erf", "exp", "expm1", "gelu", "log", "pow", "sigmoid", "tanh")
_MANY_TILES = 32
_CACHE_WAYS = 8  # of the level 1 cache


@dataclass(frozen=True)
class RegisterTile:
    rows: int
    columns: int


def best_register_tile(
    rows: int,
    columns: int,
    lanes: int,
    machine: Machine,
    *,
    stride: int,
    run: int | None = None,
    depth: int = 1,
    spare: int = 0,
    widest: int = _MOST_VECTORS,
    share: Callable[[int], float] = lambda _: 1.0,
) -> RegisterTile:
    """The tile that a model of the multiply-add and load units finds fastest for this product.

    Rows are `stride` elements apart. If that holds only within each `run` of them, a tile that may
    straddle two runs works out every row's address, which counts where the `depth` is small.
    The multiply-add itself takes `spare` registers. Tiles of a height do its `share` of the terms.
    """
    unit, vectors = machine.vector_unit, -(-columns // lanes)
    shares_sets = stride * unit.vector_bytes // lanes % CACHE_WAY_BYTES == 0
    most_rows = min(rows, _CACHE_WAYS - 1 if shares_sets else _MOST_ROWS)
    heights = [*range(1, most_rows + 1)]
    if run and most_rows < run <= _MOST_TRIED_ROWS and share(run) < 1 and not shares_sets:
        heights.append(run)  # whose rows share one address
    spare += unit.registers > 16
    candidates = [
        (height, width)
        for width in range(1, min(vectors, widest, _MOST_VECTORS) + 1)
        for height in heights
        if height <= unit.tallest_tile(width, spare)
    ]

    def cycles(tile: tuple[int, int]) -> float:
        addressing = _ADDRESS_CYCLES / depth if run and run % tile[0] else 0
        total = _tile_cycles(rows, vectors, *tile, unit, addressing)
        # A tile of one vector waits for its loads, which costs more than it can skip.
        total *= share(tile[0]) if tile[1] > 1 else 1
        # A remainder costs code, and unbalances the threads.
        return total * (1.01 if rows % tile[0] else 1) * (1.04 if vectors % tile[1] else 1)

    height, width = min(candidates, key=cycles)
    return RegisterTile(height, width * lanes)


def register_tiles(rows: int, columns: int, lanes: int, machine: Machine) -> list[RegisterTile]:
    """The tiles that fit the registers, and have enough sums to be worth measuring."""
    unit, vectors = machine.vector_unit, -(-columns // lanes)
    shapes = [
        (height, width)
        for width in range(1, min(vectors, _MOST_VECTORS) + 1)
        if width in (1, 2, 4) or vectors % width == 0 or (width == 3 and vectors > 8)
        for height in range(1, min(rows, _MOST_TRIED_ROWS, unit.tallest_tile(width)) + 1)
    ]
    least = max(height * width for height, width in shapes) * 0.4
    return [RegisterTile(h, w * lanes) for h, w in shapes if h * w >= least]


def even_steps(extent: int, multiple: int = 1, most: int = 64) -> list[int]:
    """Near-equal parts of `extent`, of about 1, 2, 4... `most` times `multiple`."""
    sizes = (multiple << shift for shift in range(most.bit_length()))
    return sorted({even_step(extent, size, multiple) for size in sizes})


def product_traits(
    tile: RegisterTile, sizes: tuple[int, int, int], block_rows: int, tasks: int, workload: Workload
) -> Traits:
    """For a product of `sizes` rows, depth and columns, in which a task takes a block of rows."""
    (rows, depth, columns), lanes = sizes, workload.lanes
    block_rows, vectors, width = min(block_rows, rows), -(-columns // lanes), tile.columns // lanes
    cycles = sum(
        count * _tile_cycles(block, vectors, tile.rows, width, workload.machine.vector_unit)
        for count, block in _pieces(rows, block_rows)
    )
    cache = workload.machine.level2_bytes / dtypes.byte_width(workload.anchor.dtype)
    return {
        "rows": rows,
        "depth": depth,
        "columns": columns,
        "height": tile.rows,
        "width": tile.columns / lanes,
        "sums": tile.rows * tile.columns / lanes,
        "cycles": max(cycles, vectors * STEPS_PER_WEIGHT / 2) * depth,
        "cycles_per_step": cycles / (rows * vectors),
        "tasks": tasks,
        "tiles_in_block": block_rows / tile.rows,
        "blocks": rows / block_rows,
        "block_fill": rows / (-(-rows // block_rows) * block_rows),
        "panel_fill": columns / (-(-columns // tile.columns) * tile.columns),
        "panel_in_cache": depth * tile.columns / cache,
        "block_in_cache": depth * block_rows / cache,
    }


def _tile_cycles(
    rows: int, vectors: int, height: int, width: int, unit: VectorUnit, addressing: float = 0
) -> float:
    """For one step of the depth, over all tiles and their remainders."""
    return sum(
        row_count * column_count * (_step_cycles(piece, across, unit) + piece * addressing)
        for row_count, piece in _pieces(rows, height)
        for column_count, across in _pieces(vectors, max(width, 1))
    )


def _pieces(extent: int, step: int) -> list[tuple[int, int]]:
    return [(extent // step, step), (extent % step > 0, extent % step)]


def _step_cycles(height: int, width: int, unit: VectorUnit) -> float:
    # Loads are not free even when they fit beside the arithmetic: most come from the level 2 cache.
    return (
        max(height * width, height + width, unit.least_sums) / 2 + 0.1 * height + 0.3 * width + 0.3
    )


def depth_step_for(panel_bytes: int, machine: Machine) -> int | None:
    """A panel is used part by part unless the cache holds it, the next one, and the inputs."""
    return DEPTH_STEP if panel_bytes > machine.level2_bytes // 4 else None


def pack_panels(
    outer: Shape, depth: Shape, columns: Size, width: int, element: Callable[..., Expr]
) -> Tensor:
    """`element(*outer, *depth, column)` as [*outer, panel, *depth, width], filled up with zeros."""

    def packed(*i: Expr) -> Expr:
        column = i[len(outer)] * width + i[-1]
        value = element(*i[: len(outer)], *i[len(outer) + 1 : -1], column)
        return arithmetic.cast(arithmetic.select(column < columns, value, 0), value.dtype)

    return compute((*outer, index.ceil_divide(columns, width), *depth, width), packed, "panels")


def in_tiles(stage: Stage, tile: RegisterTile, tail: str = "peel") -> tuple[Axis, Axis, Axis, Axis]:
    """Splits a matrix. Gives the loops over tiles and panels, and a tile's rows and columns."""
    *_, row, column = stage.op.axis
    number, row = stage.split(row, tile.rows, tail=tail)
    panel, column = stage.split(column, tile.columns)
    return number, panel, row, column


def tail_for(workload: Workload, rows: Size, height: int) -> str:
    """An image's pixels make so many tiles that a slower last one does not count. A text's rows
    may be very few, whatever is typical."""
    is_image = workload.operator is convolution and workload.anchor.ndim > 3
    return "halve" if is_image and workload.typical(rows) >= _MANY_TILES * height else "peel"


def has_long_epilogue(stage: Stage) -> bool:
    """One that needs registers of its own, and so takes the sums from memory, row by row."""
    steps = subexpressions(stage.op.body) if stage.op.body is not None else ()
    return any(isinstance(step, Call) and step.function in _LONG_FUNCTIONS for step in steps)


def schedule_tiles(
    schedule: Schedule,
    result: Tensor,
    sums: Tensor,
    row: Axis,
    column: Axis,
    height: int,
    *,
    multiplier: Multiplier | None = None,
    depth_step: int | None = None,
    panels: Tensor | None = None,
    panel_loop: Axis | None = None,
    unrolled: Sequence[Axis] = (),
    tail: str = "peel",
) -> None:
    """Schedule `sums`, and the two innermost loops of `result`: its rows, and one panel's columns.

    `depth_step` cuts the last reduction loop, so that all rows use a part of the panel before the
    next part is needed. With `panels`, the next part or panel is prefetched meanwhile.
    """
    consumer, producer = schedule[result], schedule[sums]
    *others, sum_row, sum_column = producer.op.axis
    axes = list(producer.op.reduce_axis)
    in_word = [axes.pop()] if multiplier and multiplier.instruction else []
    *taps, depth = axes
    if depth_step is None or is_at_most(depth.size, depth_step):
        if not is_at_most(row.size, height):
            _, row = consumer.split(row, height, tail=tail)
        if not has_long_epilogue(consumer):
            consumer.unroll(row)
        producer.compute_at(consumer, consumer.leaves[consumer.position(row, "tile") - 1])
        producer.reorder(*others, *taps, depth, *in_word, sum_row, sum_column)
        if panels is not None and panel_loop is not None:
            consumer.prefetch(panels, panel_loop, 1, spread=depth)
    else:
        producer.compute_at(consumer, consumer.leaves[consumer.position(row, "tile") - 1])
        part, depth = producer.split(depth, depth_step)
        tile, sum_row = producer.split(sum_row, height, tail=tail)
        producer.reorder(*others, *taps, part, tile, depth, *in_word, sum_row, sum_column)
        if panels is not None:
            producer.prefetch(panels, part, 1, spread=depth)
    for axis in (*unrolled, sum_row):
        producer.unroll(axis)
    if multiplier:
        multiplier.tensorize(producer)
    producer.vectorize(sum_column)
    consumer.vectorize(column)
