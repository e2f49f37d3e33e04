"""Tiled matrix products, and convolutions as implicit ones.

A block computes a tile of the result, and each of its threads keeps a part of that in registers.
The operands are padded with zeros to whole tiles as they are read, so the inner loops need no test.
Where there are too few tiles to fill the device, the depth is split among blocks as well.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from tilewright import dtypes
from tilewright.kernels.coded_matmul import row_count
from tilewright.kernels.gpu.binding import (
    BLOCK_X,
    BLOCK_Y,
    BLOCK_Z,
    THREAD,
    VECTOR,
    keep_in_registers,
    schedule_threads,
    share,
)
from tilewright.kernels.gpu.codes import MOST_FEW_ROWS, is_coded
from tilewright.kernels.gpu.reductions import Reduce
from tilewright.kernels.product import Product
from tilewright.kernels.workload import Alternative, Template, Traits, Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Const, Expr, Shape, Size
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.broadcasting import broadcast_indices
from tilewright.tensors.tensor import Axis, Reduction, Tensor, compute, reduce_axis

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
# Rough figures for one unit, in cycles. They only rank the candidates.
_LANES, _RESIDENT_THREADS = 128, 1024
_MEMORY_LATENCY, _LAUNCH, _BYTES_PER_CYCLE = 500, 4000, 24


@dataclass(frozen=True)
class Operand:
    """A factor as it lies in fast memory, and how to find (*batch, row or column, k) there."""

    tensor: Tensor
    at: Callable[..., Expr]


@dataclass(frozen=True)
class _Tiled(Template):
    tile_rows: int
    tile_columns: int
    thread_rows: int
    thread_columns: int
    tile_depth: int
    splits: int = 1

    SHAPES: ClassVar[tuple[tuple[int, ...], ...]]  # among which the default is chosen
    TRIED_SHAPES: ClassVar[tuple[tuple[int, ...], ...]] = ()  # which only the tuner tries

    @classmethod
    def default(cls, workload: Workload) -> Self | None:
        """None if no tile fits the device."""
        product, width = Product.of(workload), dtypes.byte_width(workload.anchor.dtype)
        fitting = cls._fitting(cls.SHAPES, workload)
        return min(fitting, key=lambda c: c._cycles(workload, product, width), default=None)

    @classmethod
    def candidates(cls, workload: Workload) -> list[Self]:
        depth = workload.typical(Product.of(workload).depth)
        fitting = cls._fitting(dict.fromkeys(cls.SHAPES + cls.TRIED_SHAPES), workload)
        return [c for c in fitting if (c.splits - 1) * 2 * c.tile_depth < depth]

    def traits(self, workload: Workload) -> Traits:
        product, width = Product.of(workload), dtypes.byte_width(workload.anchor.dtype)
        rows, depth, columns = map(workload.typical, (product.rows, product.depth, product.columns))
        tiles = -(-rows // self.tile_rows) * -(-columns // self.tile_columns)
        return {
            "depth": depth,
            "threads": self.threads,
            "tasks": tiles * self.splits,
            "sums": self.thread_rows * self.thread_columns,
            "fill": rows * columns / (tiles * self.tile_rows * self.tile_columns),
            "cycles": self._cycles(workload, product, width),
        }

    @classmethod
    def _fitting(cls, shapes: Iterable[tuple[int, ...]], workload: Workload) -> list[Self]:
        product, gpu = Product.of(workload), workload.gpu
        width = dtypes.byte_width(workload.anchor.dtype)
        # A split's partial results take memory in proportion to a size that may be large.
        is_fixed = isinstance(index.product([*workload.anchor.shape, product.depth]), int)
        return [
            candidate
            for shape in shapes
            for splits in (_SPLITS if is_fixed else (1,))
            if (candidate := replace(cls(*shape), splits=splits)).threads <= gpu.most_threads
            and candidate._shared_bytes(width) <= gpu.shared_bytes
            and candidate.thread_rows * candidate.thread_columns * width <= 256
        ]

    @property
    def threads(self) -> int:
        return self.tile_rows // self.thread_rows * self.tile_columns // self.thread_columns

    def alternative(self, workload: Workload) -> Alternative | None:
        """A decoder's one kernel meets both whole prompts and single tokens."""
        are_few = index.less(row_count(workload), MOST_FEW_ROWS + 1)
        if not is_coded(workload) or isinstance(are_few, Const):
            return None
        return Alternative(are_few, Reduce.default(workload).schedule(workload))

    def schedule(self, workload: Workload) -> Schedule:
        product = Product.of(workload)
        padded, part = self._padded(product)
        left, right = self._operands(workload, padded)

        def total(split: Expr, *i: Expr) -> Reduction:
            *batch, row, column = i
            k, shared = reduce_axis(part), broadcast_indices(product.right_batch, batch)
            first = left.at(*batch, row, split * part + k)
            return workload.multiplier.sum(first, right.at(*shared, column, split * part + k), [k])

        sums = compute((self.splits, *product.batch, padded.rows, padded.columns), total, "sums")
        shape = (*product.batch, product.rows, product.columns)
        parts = sums
        if self.splits > 1:
            parts = compute((self.splits, *shape), lambda *i: sums[i], "parts")

        def order(values: Shape) -> Shape:
            """To and from the order of the result's axes."""
            return (*values[-2::-1], values[-1]) if product.has_rows_first else values

        def result(*i: Expr) -> Expr:
            first, *others = (parts[(split, *order(i))] for split in range(self.splits))
            return sum(others, first)

        output = workload.output(order(shape), result)
        schedule = workload.schedule(output)
        if self.splits > 1:
            schedule_threads(schedule[output], workload.gpu)
            stage, (split, *axes) = schedule[parts], parts.op.axis
            stage.bind(split, BLOCK_Z)
        else:
            stage, axes = schedule[output], list(order(output.op.axis))  # type: ignore[arg-type]
        self._accumulate(schedule, schedule[sums], stage, self._tile(stage, axes), left, right)
        workload.multiplier.tensorize(schedule[sums])
        return schedule

    def _padded(self, product: Product) -> tuple[Product, Size]:
        """The product in whole tiles, and the depth of one split."""

        def left(*i: Expr) -> Expr:
            is_real = (i[-2] < product.rows) & (i[-1] < product.depth)
            return arithmetic.select(is_real, product.left(*i), 0)

        def right(*i: Expr) -> Expr:
            is_real = (i[-2] < product.depth) & (i[-1] < product.columns)
            return arithmetic.select(is_real, product.right(*i), 0)

        part = index.round_up(index.ceil_divide(product.depth, self.splits), self.tile_depth)
        return replace(
            product,
            rows=index.round_up(product.rows, self.tile_rows),
            columns=index.round_up(product.columns, self.tile_columns),
            depth=index.product([part, self.splits]),
            left=left,
            right=right,
        ), part

    def _tile(self, stage: Stage, axes: list[Axis]) -> Axis:
        *batch, row, column = axes
        block_row, row = stage.split(row, self.tile_rows, tail="pad")
        block_column, column = stage.split(column, self.tile_columns, tail="pad")
        thread_row, row = stage.split(row, self.thread_rows)
        thread_column, column = stage.split(column, self.thread_columns)
        threads = self._thread_order(stage, thread_row, thread_column)
        stage.reorder(*batch, block_row, block_column, *threads, row, column)
        stage.bind(stage.fuse(*batch, block_row), BLOCK_X)
        stage.bind(block_column, BLOCK_Y)
        stage.bind(thread := stage.fuse(*threads), THREAD)
        stage.unroll(row)
        stage.vectorize(column)
        return thread

    def _cycles(self, workload: Workload, product: Product, width: int) -> float:
        gpu = workload.gpu
        batch, rows, columns, depth = map(
            workload.typical,
            (index.product(product.batch), product.rows, product.columns, product.depth),
        )
        tiles = batch * -(-rows // self.tile_rows) * -(-columns // self.tile_columns)
        blocks = -(-tiles * self.splits // gpu.units)  # on one unit
        fetch = (self.tile_rows + self.tile_columns) * width / _BYTES_PER_CYCLE
        work = self.tile_depth * max(self._instructions() * self.threads / _LANES, fetch)
        waves = -(-blocks * self.threads // _RESIDENT_THREADS)
        steps = -(-depth // (self.splits * self.tile_depth))
        cycles = (steps + 1) * max(blocks * work, waves * _MEMORY_LATENCY)
        if self.splits > 1:
            traffic = 2 * self.splits * batch * rows * columns * width
            cycles += _LAUNCH + traffic / (gpu.units * _BYTES_PER_CYCLE)
        return cycles

    def _instructions(self) -> float:
        """What a thread issues for one step of the depth."""
        return self.thread_rows * self.thread_columns + self.thread_rows + self.thread_columns

    def _shared_bytes(self, width: int) -> int:
        return (self.tile_rows + self.tile_columns) * (self.tile_depth + VECTOR) * width

    def _thread_order(self, stage: Stage, row: Axis, column: Axis) -> list[Axis]:
        return [row, column]

    @abstractmethod
    def _operands(self, workload: Workload, product: Product) -> tuple[Operand, Operand]: ...

    @abstractmethod
    def _accumulate(
        self,
        schedule: Schedule,
        sums: Stage,
        parent: Stage,
        thread: Axis,
        left: Operand,
        right: Operand,
    ) -> None: ...


def _stored(workload: Workload, tensor: Tensor) -> Tensor:
    """A tensor for a block to fetch. Constants are laid out for that at compile time."""
    if not workload.is_constant(tensor):
        return tensor
    packed = workload.prepared(tensor)
    return compute(tensor.shape, lambda *i: packed[i], f"{tensor.name}.shared")


def _left_in_rows(product: Product) -> Operand:
    tensor = compute((*product.batch, product.rows, product.depth), product.left, "left")
    return Operand(tensor, tensor)


@dataclass(frozen=True)
class Tiles(_Tiled):
    """Both factors pass through shared memory."""

    SHAPES = (
        (128, 128, 8, 8, 8),
        (128, 64, 8, 4, 16),
        (64, 64, 4, 4, 16),
        (64, 32, 4, 4, 16),
        (32, 64, 4, 4, 16),
        (32, 32, 2, 4, 32),
        (16, 64, 2, 4, 32),
        (64, 16, 2, 4, 16),
        (32, 32, 4, 4, 16),
        (64, 4, 1, 4, 16),
    )
    TRIED_SHAPES = tuple(
        (rows, columns, *own, depth)
        for rows, columns, own, depth in itertools.product(
            (32, 64, 128), (32, 64, 128), ((2, 4), (4, 4), (8, 4), (8, 8)), (8, 16, 32)
        )
        if 32 <= rows * columns // (own[0] * own[1]) <= 512
    )

    def _operands(self, workload: Workload, product: Product) -> tuple[Operand, Operand]:
        shape = (*product.right_batch, product.depth, product.columns)
        right = _stored(workload, compute(shape, product.right, "right"))
        return _left_in_rows(product), Operand(right, lambda *i: right[(*i[:-2], i[-1], i[-2])])

    def _accumulate(
        self,
        schedule: Schedule,
        sums: Stage,
        parent: Stage,
        thread: Axis,
        left: Operand,
        right: Operand,
    ) -> None:
        step, k = sums.split(sums.op.reduce_axis[0], self.tile_depth)
        keep_in_registers(sums, parent, thread)
        sums.unroll(k)
        for operand in (left, right):
            share(schedule, operand.tensor, sums, step, self.threads, VECTOR).double_buffer()
        schedule[left.tensor].storage_align(left.tensor.op.axis[-2], self.tile_depth, VECTOR)


@dataclass(frozen=True)
class TensorCores(_Tiled):
    """The factors are rounded to float16 on their way into shared memory."""

    SHAPES = (
        (128, 128, 8, 8, 32),
        (128, 64, 4, 8, 32),
        (64, 64, 4, 8, 32),
        (64, 32, 4, 4, 32),
        (32, 64, 4, 4, 32),
        (32, 32, 2, 4, 64),
        (16, 64, 2, 4, 64),
    )
    # A warp is this many groups of threads, with this many in each.
    _GROUPS, _MEMBERS = 8, 4
    _STEP = 8

    def _instructions(self) -> float:
        return super()._instructions() / self._STEP

    def _thread_order(self, stage: Stage, row: Axis, column: Axis) -> list[Axis]:
        warp_row, group = stage.split(row, self._GROUPS)
        warp_column, member = stage.split(column, self._MEMBERS)
        return [warp_row, warp_column, group, member]

    def _operands(self, workload: Workload, product: Product) -> tuple[Operand, Operand]:
        def right(*i: Expr) -> Expr:
            return product.right(*i[:-2], i[-1], i[-2])

        rows = (*product.batch, product.rows, product.depth)
        columns = (*product.right_batch, product.columns, product.depth)
        return (
            _dealt(workload, "left", rows, product.left, self.tile_rows, self.thread_rows, 1),
            _dealt(workload, "right", columns, right, self.tile_columns, self.thread_columns, 2),
        )

    def _accumulate(
        self,
        schedule: Schedule,
        sums: Stage,
        parent: Stage,
        thread: Axis,
        left: Operand,
        right: Operand,
    ) -> None:
        *outer, row, column = sums.op.axis
        step, k = sums.split(sums.op.reduce_axis[0], self.tile_depth)
        piece, k = sums.split(k, self._STEP)
        rows, columns, row, column = sums.tile(row, column, 2, 2)
        sums.reorder(*outer, step, piece, rows, columns, k, row, column)
        for axis in (piece, rows, columns, row, column):
            sums.unroll(axis)
        sums.tensorize(k, "mma.m16n8k8")
        sums.compute_at(parent, thread)
        for tensor, vector in ((left.tensor, VECTOR), (right.tensor, 2 * VECTOR)):
            stage = share(schedule, tensor, sums, step, self.threads, vector)
            stage.double_buffer()
            stage.storage_align(tensor.op.axis[-2], self.tile_depth, self._STEP)


def _dealt(
    workload: Workload,
    name: str,
    shape: Shape,
    element: Callable[..., Expr],
    tile: int,
    own: int,
    run: int,
) -> Operand:
    """Each thread has `own` neighbouring lines of a tile, and an instruction reads a `run` of them
    from each thread. Here those lie side by side, and so in different banks of the memory."""
    *batch, lines, depth = shape

    def stored(*i: Expr) -> Expr:
        *outer, block, turn, thread, line, k = i
        position = block * tile + thread * own + turn * run + line
        return arithmetic.cast(element(*outer, position, k), "float16")

    layout = (*batch, index.plain(lines // tile), own // run, tile // own, run, depth)
    tensor = _stored(workload, compute(layout, stored, name))

    def at(*i: Expr) -> Expr:
        *outer, line, k = i
        place = (line // tile, line % own // run, line % tile // own, line % run)
        return arithmetic.cast(tensor[(*outer, *place, k)], "float32")

    return Operand(tensor, at)


@dataclass(frozen=True)
class Subgroups(_Tiled):
    """For Intel's graphics. A block is one subgroup, whose threads pass the left factor around in
    registers, and read the right one together from global memory."""

    SHAPES = tuple(
        (rows, 16 * columns, rows, columns, 16)
        for rows, columns in ((8, 4), (8, 2), (8, 1), (4, 2), (2, 1))
    )

    def _shared_bytes(self, width: int) -> int:
        return 0

    def _operands(self, workload: Workload, product: Product) -> tuple[Operand, Operand]:
        tile, own = self.tile_columns, self.thread_columns

        def stored(*i: Expr) -> Expr:
            *outer, block, k, turn, thread = i
            return product.right(*outer, k, block * tile + thread * own + turn)

        blocks = index.plain(product.columns // tile)
        layout = (*product.right_batch, blocks, product.depth, own, self.threads)
        panels = compute(layout, stored, "panels")
        panels = workload.inlined(panels) if is_coded(workload) else workload.prepared(panels)

        def element(*i: Expr) -> Expr:
            *outer, column, k = i
            return panels[(*outer, column // tile, k, column % own, column % tile // own)]

        right = compute((*product.right_batch, product.columns, product.depth), element, "right")
        return _left_in_rows(product), Operand(right, right)

    def _accumulate(
        self,
        schedule: Schedule,
        sums: Stage,
        parent: Stage,
        thread: Axis,
        left: Operand,
        right: Operand,
    ) -> None:
        passed = schedule.cache_read(left.tensor, "local", sums.op)
        step, k = sums.split(sums.op.reduce_axis[0], self.tile_depth)
        keep_in_registers(sums, parent, thread)
        sums.unroll(k)
        share(schedule, left.tensor, sums, step, self.threads).set_scope("warp")
        for stage in (schedule[passed], schedule[right.tensor]):
            stage.compute_at(sums, k)
            for axis in stage.op.axis:
                stage.unroll(axis)
