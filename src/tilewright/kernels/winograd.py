"""3x3 convolution by Winograd's method, which needs up to four times fewer multiplications.

The output is cut into square tiles. Each tile's input patch and the weights are transformed to a
grid of points; at each point the channels are mixed by a matrix product; and the products are
transformed back.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tilewright.kernels.tasks import even_step
from tilewright.kernels.tiles import (
    STEPS_PER_WEIGHT,
    TYPICAL_BATCH,
    WANTED_TASKS,
    RegisterTile,
    best_register_tile,
    even_steps,
    product_traits,
    register_tiles,
    schedule_tiles,
)
from tilewright.kernels.winograd_matrices import TAPS, Transforms, transforms
from tilewright.kernels.workload import Template, Traits, Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import choose
from tilewright.loops.expr import Expr, Size
from tilewright.operators.movement import pad
from tilewright.operators.windows import Window
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Axis, Reduction, Tensor, compute, reduce, reduce_axis

_TILE_SIZES = (2, 3, 4)
# What transforming one point of one vector costs, in vector multiply-adds.
_STEPS_PER_POINT = 10
_LEAST_GAIN = 1 / 0.9


@dataclass(frozen=True)
class Winograd(Template):
    tile_size: int  # outputs along each side of a tile
    tile_rows: int  # tiles in a register tile
    tile_oc: int
    # A task takes this many tiles through all three steps. With None, each step is a parallel loop
    # of its own, and the tasks of the product divide the weights, so that those are read once.
    block_tiles: int | None

    @classmethod
    def default(cls, workload: Workload) -> Winograd | None:
        """None if the convolution does not suit this method."""
        if winograd_gain(workload) < _LEAST_GAIN:
            return None
        weight, machine = workload.operands[1], workload.machine
        slabs = 1 if isinstance(workload.anchor.shape[0], int) else TYPICAL_BATCH
        outputs, inputs = workload.typical(weight.shape[0]), workload.typical(weight.shape[1])
        size = min(_TILE_SIZES, key=partial(_cost, workload))
        tiles, points = _tile_count(workload, size), (size + TAPS - 1) ** 2
        tile = best_register_tile(tiles, outputs, workload.lanes, machine, stride=inputs)
        overflows_cache = 4 * points * inputs * outputs > 0.6 * machine.level2_bytes
        if overflows_cache and 2 * inputs * outputs >= slabs * tiles * (inputs + outputs):
            return cls(size, tile.rows, tile.columns, None)
        most = tiles // (WANTED_TASKS // 2 if overflows_cache else WANTED_TASKS)
        most = max(2 * tile.rows, min(4 * tile.rows, most))
        return cls(size, tile.rows, tile.columns, even_step(tiles, most, tile.rows))

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Winograd]:
        outputs = workload.typical(workload.anchor.shape[-1])
        for size in _TILE_SIZES if _can_transform(workload) else ():
            tiles = _tile_count(workload, size)
            for tile in register_tiles(tiles, outputs, workload.lanes, workload.machine):
                for block_tiles in (None, *even_steps(tiles, tile.rows, most=8)):
                    yield cls(size, tile.rows, tile.columns, block_tiles)

    def traits(self, workload: Workload) -> Traits:
        outputs, inputs = map(workload.typical, workload.operands[1].shape[:2])
        tiles, points = _tile_count(workload, self.tile_size), (self.tile_size + TAPS - 1) ** 2
        block = self.block_tiles or tiles
        tasks = -(-tiles // block) if self.block_tiles else points * -(-outputs // self.tile_oc)
        tile = RegisterTile(self.tile_rows, self.tile_oc)
        traits = product_traits(tile, (tiles, inputs, outputs), block, tasks, workload)
        return traits | {"cycles": points * traits["cycles"]}

    def schedule(self, workload: Workload) -> Schedule:
        data, weight = workload.in_order(workload.operands[0]), workload.operands[1]
        size, width, matrices = self.tile_size, self.tile_oc, transforms(self.tile_size)
        side = size + TAPS - 1
        batch, *sizes, outputs = workload.anchor.shape
        inputs = data.shape[-1]
        # Images share register tiles, unless their number is open: then each is a slab of its own.
        slabs, images = (1, batch) if isinstance(batch, int) else (batch, 1)
        grid = (images, *(index.ceil_divide(extent, size) for extent in sizes))
        tiles = index.product(grid)
        padded = _pad_to_whole_tiles(data, workload.attributes["window"], sizes, grid[1:], size)
        panels = workload.prepared(_transform_weights(weight, matrices, width))

        def across_patch(slab: Expr, i: Expr, b: Expr, tile: Expr, c: Expr) -> Expr:
            image, y, x = index.unravel(tile, grid)
            patch_row = [padded[slab + image, y * size + i, x * size + j, c] for j in range(side)]
            return choose(b, matrices.of_input(patch_row))

        half_points = compute((slabs, side, side, tiles, inputs), across_patch, "half_points")
        points = compute(
            half_points.shape,
            lambda slab, a, b, tile, c: choose(
                a, matrices.of_input([half_points[slab, i, b, tile, c] for i in range(side)])
            ),
            "points",
        )
        k = reduce_axis(inputs, "ic")
        sums = compute(
            (slabs, side, side, tiles, outputs),
            lambda slab, a, b, tile, c: reduce(
                "sum", points[slab, a, b, tile, k] * panels[a, b, c // width, k, c % width], k
            ),
            "sums",
        )
        products = compute(sums.shape, lambda *i: sums[i], "products")
        half_tiles = compute(
            (slabs, side, size, tiles, outputs),
            lambda slab, a, j, tile, c: choose(
                j, matrices.of_products([products[slab, a, b, tile, c] for b in range(side)])
            ),
            "half_tiles",
        )

        def pixel(slab: Expr, image: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
            tile = index.ravel((image, y // size, x // size), grid)
            return choose(
                y % size,
                matrices.of_products([half_tiles[slab, a, x % size, tile, c] for a in range(side)]),
            )

        output = workload.output((slabs, images, *sizes, outputs), pixel)
        schedule = workload.schedule(output)
        schedule[padded].compute_inline()
        tile_loop = self._schedule_output(schedule[output], schedule[half_tiles], workload.lanes)
        self._schedule_points(schedule[points], schedule[half_points], workload.lanes)
        stage = schedule[products]
        _stagger_planes(stage)
        slab, a, b, tile, c = products.op.axis
        panel, c = stage.split(c, width)
        stage.reorder(a, b, panel, slab, tile)
        if self.block_tiles is None:
            panel = stage.fuse(a, b, panel, slab)
            stage.parallel(panel)
            schedule[output].parallel(schedule[output].fuse(output.op.axis[0], tile_loop))
        else:
            # Peeling a block of run-time size would copy the transforms for each remainder.
            tail = "peel" if isinstance(tiles, int) else "mask"
            block, _ = schedule[output].split(tile_loop, self.block_tiles, tail=tail)
            block = schedule[output].fuse(output.op.axis[0], block)
            schedule[output].parallel(block)
            schedule[points].compute_at(schedule[output], block)
            stage.compute_at(schedule[output], block)
        schedule_tiles(
            schedule, products, sums, tile, c, self.tile_rows, panels=panels, panel_loop=panel
        )
        return schedule

    def _schedule_output(self, stage: Stage, half: Stage, lanes: int) -> Axis:
        """Gives the loop over tiles."""
        _, image, y, x, c = stage.op.axis
        tile_y, y = stage.split(y, self.tile_size, tail="mask")
        tile_x, x = stage.split(x, self.tile_size, tail="mask")
        vector, c = stage.split(c, lanes)
        stage.reorder(image, tile_y, tile_x, vector, x, y, c)
        half.compute_at(stage, vector)
        _in_registers(stage, x, y, c)
        _in_registers(half, half.op.axis[1], half.op.axis[2], half.op.axis[-1])
        return stage.fuse(image, tile_y, tile_x)

    def _schedule_points(self, stage: Stage, half: Stage, lanes: int) -> None:
        slab, a, b, tile, c = stage.op.axis
        vector, c = stage.split(c, lanes)
        stage.reorder(slab, tile, vector, b, a, c)
        if self.block_tiles is None:
            stage.parallel(stage.fuse(slab, tile))
        _stagger_planes(stage)
        half.compute_at(stage, vector)
        _in_registers(stage, b, a, c)
        _in_registers(half, half.op.axis[1], half.op.axis[2], half.op.axis[-1])


def winograd_gain(workload: Workload) -> float:
    """How many times as fast as the direct method it is expected to be."""
    if not _can_transform(workload):
        return 0
    return _cost(workload, 1) / min(_cost(workload, size) for size in _TILE_SIZES)


def _cost(workload: Workload, size: int) -> float:
    """A size of 1 is the direct method."""
    outputs, inputs = map(workload.typical, workload.operands[1].shape[:2])
    tiles, points = _tile_count(workload, size), (size + TAPS - 1) ** 2
    products = inputs * outputs * max(tiles, STEPS_PER_WEIGHT)
    vectors = -(-inputs // workload.lanes) * workload.lanes + outputs
    return points * (products + (size > 1) * tiles * vectors * _STEPS_PER_POINT)


def _can_transform(workload: Workload) -> bool:
    window, weight = workload.attributes["window"], workload.operands[1]
    return (
        window.shape == (TAPS, TAPS)
        and window.strides == window.dilations == (1, 1)
        and workload.attributes["groups"] == 1
        and weight.dtype == "float32"
        and workload.is_constant(weight)
    )


def _tile_count(workload: Workload, size: int) -> int:
    batch, height, width, _ = workload.anchor.shape
    # An open batch gets the tile size of one image, for which larger weights would not pay.
    images = workload.typical(batch) if isinstance(batch, int) else 1
    return images * -(-workload.typical(height) // size) * -(-workload.typical(width) // size)


def _in_registers(stage: Stage, first: Axis, second: Axis, channel: Axis) -> None:
    stage.unroll(first)
    stage.unroll(second)
    stage.vectorize(channel)


def _stagger_planes(stage: Stage) -> None:
    """A transform touches every point's plane at once, so planes must not share cache sets."""
    stage.storage_align(stage.op.axis[2], 32, 16)


def _pad_to_whole_tiles(
    data: Tensor, window: Window, sizes: list[Size], counts: tuple[Size, ...], size: int
) -> Tensor:
    padding = [
        (before, index.plain(after + count * size - extent))
        for (before, after), extent, count in zip(window.padding, sizes, counts, strict=True)
    ]
    return pad.formula(data, padding=((0, 0), *padding, (0, 0)), fill=0)


def _transform_weights(weight: Tensor, matrices: Transforms, width: int) -> Tensor:
    outputs, inputs, *_ = weight.shape
    side = len(matrices.weight)
    r, s = reduce_axis(TAPS, "r"), reduce_axis(TAPS, "s")

    def entry(row: Expr, column: Expr) -> Expr:
        return choose(row, [choose(column, values) for values in matrices.weight])

    def tap(r: Expr, s: Expr, panel: Expr, k: Expr, lane: Expr) -> Expr:
        column = panel * width + lane
        return arithmetic.select(column < outputs, weight[column, k, r, s], 0)

    def element(a: Expr, b: Expr, *i: Expr) -> Reduction:
        return reduce("sum", entry(a, r) * entry(b, s) * taps[(r, s, *i)], [r, s])

    taps = compute((TAPS, TAPS, index.ceil_divide(outputs, width), inputs, width), tap, "taps")
    return compute((side, side, *taps.shape[2:]), element, "panels")
