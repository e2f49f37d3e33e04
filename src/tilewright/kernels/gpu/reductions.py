"""Reductions whose terms are shared among threads. They always add in the same order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.kernels.gpu.binding import (
    BLOCK_X,
    THREAD,
    THREADS,
    block_sizes,
    block_threads,
    power_of_two,
    schedule_threads,
    share,
)
from tilewright.kernels.gpu.codes import PANEL, is_coded, sums_by_words
from tilewright.kernels.gpu.general import inline_movement
from tilewright.kernels.norms import in_rows
from tilewright.kernels.product import Product
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr
from tilewright.loops.rewrite import loads_in
from tilewright.operators import reductions
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.tensors.broadcasting import broadcast_indices
from tilewright.tensors.tensor import (
    Axis,
    Reduction,
    Tensor,
    between,
    compute,
    reduce,
    reduce_axis,
)

_WARP = 32
_THREADS_TO_FILL_A_UNIT = 1024
_LEAST_TERMS = 4  # for a thread
_LEAST_TERMS_OF_A_SPLIT = 64  # for a thread, to pay for a second launch
_SECOND_LEVEL = 16


@dataclass(frozen=True)
class Reduce(Template):
    """Also for pools with few results, and for products with few rows."""

    results: int  # in a block
    slices: int  # threads for each result
    splits: int  # blocks for each result; a second launch combines them
    is_along: bool  # whether neighbouring threads take neighbouring terms, or else results

    @classmethod
    def default(cls, workload: Workload) -> Reduce:
        op, gpu = workload.anchor.op, workload.gpu
        count = workload.typical(index.product(workload.anchor.shape))
        length = workload.typical(index.product(axis.size for axis in op.reduce_axis))
        threads, is_along = block_threads(gpu), _runs_along_terms(workload)
        if is_coded(workload):
            results = min(PANEL, threads)
            return cls(results, threads // results, 1, is_along)
        wanted = gpu.units * _THREADS_TO_FILL_A_UNIT // count
        most = threads if is_along else threads // min(power_of_two(count), _WARP)
        slices = power_of_two(min(max(wanted, _WARP * is_along), length // _LEAST_TERMS, most))
        splits = min(wanted // slices, length // (slices * _LEAST_TERMS_OF_A_SPLIT), THREADS)
        return cls(threads // slices, slices, max(splits, 1), is_along)

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Reduce]:
        length = workload.typical(
            index.product(axis.size for axis in workload.anchor.op.reduce_axis)
        )
        is_along = _runs_along_terms(workload)
        for threads in block_sizes(workload.gpu):
            for slices in (1 << shift for shift in range(min(threads, length).bit_length())):
                for splits in (1, 2, 4, 16, 64):
                    if splits == 1 or splits * slices * _LEAST_TERMS <= length:
                        yield cls(threads // slices, slices, splits, is_along)

    def schedule(self, workload: Workload) -> Schedule:
        sums = sums_by_words(workload) if is_coded(workload) else _flat_reduction(workload)
        output = workload.output(sums.shape, sums)
        schedule = workload.schedule(output)
        inline_movement(schedule)
        result = output
        if self.splits > 1:
            stage = schedule[sums]
            split, _ = stage.split(stage.fuse(*sums.op.reduce_axis), nparts=self.splits)
            result = schedule.rfactor(sums, split)
            thread = schedule_threads(schedule[output], workload.gpu, vector=1)
            assert thread is not None
            stage.compute_at(schedule[output], thread)
            sums = schedule.cache_write(result, "local")
        stage = schedule[result]
        *outer, position = stage.op.axis
        block, thread = stage.split(position, self.results, tail="mask")
        block = stage.fuse(*outer, block)
        stage.bind(block, BLOCK_X)
        stage.bind(thread, THREAD)
        threads = self.results * self.slices
        _reduce_in_block(schedule, sums, self.slices, threads, stage, block, self.is_along)
        schedule[sums].compute_at(stage, thread)
        return schedule


def _multiplies_by_weights(workload: Workload) -> bool:
    is_plain = workload.operator is reductions.matmul and set(workload.attributes) <= {"rounded_to"}
    return is_plain and workload.is_constant(workload.operands[1])


def _runs_along_terms(workload: Workload) -> bool:
    op = workload.anchor.op
    if _multiplies_by_weights(workload):
        return True
    if is_coded(workload):
        return False
    assert op.body is not None
    last = loads_in(workload.expanded(op.body))[-1:]
    positions = [load.buffer.offset(load.operands) for load in last]
    terms = [axis for axis in op.reduce_axis if axis.size != 1]
    return any(index.stride_of(position, axis) == 1 for position in positions for axis in terms)


def _flat_reduction(workload: Workload) -> Tensor:
    anchor = workload.anchor
    op, count = anchor.op, index.product(anchor.shape)
    if not _multiplies_by_weights(workload):
        kind = op.reducer or "sum"
        return compute(
            (count,),
            lambda i: Reduction(kind, op.at(index.unravel(i, anchor.shape)), op.reduce_axis),
            "sums",
        )
    product = Product.of(workload)
    shape = (*product.right_batch, product.columns, product.depth)
    dtype = workload.attributes.get("rounded_to", anchor.dtype)

    def stored(*i: Expr) -> Expr:
        return arithmetic.cast(product.right(*i[:-2], i[-1], i[-2]), dtype)

    weights = workload.prepared(compute(shape, stored, "columns"))

    def element(i: Expr) -> Reduction:
        *batch, row, column = index.unravel(i, (*product.batch, product.rows, product.columns))
        k = reduce_axis(product.depth)
        weight = weights[(*broadcast_indices(product.right_batch, batch), column, k)]
        return reduce(
            "sum", product.left(*batch, row, k) * arithmetic.cast(weight, anchor.dtype), k
        )

    return compute((count,), element, "sums")


@dataclass(frozen=True)
class Rows(Template):
    """Softmax and the norms: a block takes one row through every stage of the formula."""

    threads: int

    @classmethod
    def default(cls, workload: Workload) -> Rows:
        wanted = max(_WARP, workload.typical(workload.anchor.shape[-1]) // 2)
        return cls(block_threads(workload.gpu, min(wanted, THREADS)))

    @classmethod
    def candidates(cls, workload: Workload) -> Iterator[Rows]:
        return map(cls, block_sizes(workload.gpu))

    def schedule(self, workload: Workload) -> Schedule:
        schedule, stage, row, column = in_rows(workload)
        _, thread = stage.split(column, self.threads, tail="mask")
        stage.bind(row, BLOCK_X)
        stage.bind(thread, THREAD)
        for tensor in between(workload.operands, workload.anchor):
            if tensor.op.reducer is not None:
                _reduce_in_block(schedule, tensor, self.threads, self.threads, stage, row, True)
                schedule[tensor].set_scope("shared")
                schedule[tensor].compute_at(stage, row)
            else:
                schedule[tensor].compute_inline()
        return schedule


def _reduce_in_block(
    schedule: Schedule,
    totals: Tensor,
    slices: int,
    threads: int,
    parent: Stage,
    loop: Axis,
    is_along: bool,
) -> None:
    """Leaves `totals` a few partial results to combine, which are in shared memory."""
    stage = schedule[totals]
    for width in [slices] * (slices > 1) + [_SECOND_LEVEL] * (slices > _WARP):
        _, piece = stage.split(stage.fuse(*stage.op.reduce_axis), width, tail="mask")
        partial = schedule.rfactor(totals, piece, factor_axis=-1 if is_along else 0)
        share(schedule, partial, parent, loop, threads)
