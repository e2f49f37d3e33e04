"""Turns a schedule into a function of the loop IR.

Loops are built from the outside in. On entering each, the builder tests the guards that have
become decidable, branches between full and partial tiles, and computes the stages attached there.
Attached stages are built anew in each branch, so a partial register tile has constant extents too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.loops import arithmetic, index, rewrite
from tilewright.loops.expr import Buffer, Expr, Load, Size, Var
from tilewright.loops.rewrite import (
    guarded_loads,
    load_rewriter,
    loads_in,
    substitute,
    substitution,
)
from tilewright.loops.stmt import (
    NOTHING,
    THREAD_KINDS,
    Allocate,
    For,
    Function,
    Grid,
    LoopKind,
    Memory,
    Stmt,
    Store,
    block,
    branch,
)
from tilewright.schedule.check import (
    check_arguments,
    check_device,
    check_needs,
    check_placement,
    is_inside,
)
from tilewright.schedule.interior import with_interior
from tilewright.schedule.intrinsic import tensorized
from tilewright.schedule.kept import visits_for, with_hosts_first
from tilewright.schedule.nest import Nest, Position
from tilewright.schedule.prefetch import Stream
from tilewright.schedule.regions import Access, Box, covering_box, whole
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import MOST_UNROLLED, Split, Stage
from tilewright.tensors.tensor import Axis, Tensor, combine, identity_of

# A register tile of run-time height gets a copy for each possible remainder, up to this many.
_MOST_REMAINDERS = 16
_MOST_FIXED_EXTENT = 4096


def lower(
    schedule: Schedule,
    arguments: Sequence[Tensor],
    name: str,
    sizes: Sequence[Var] = (),
    *,
    on_gpu: bool = False,
) -> Function:
    check_arguments(schedule.stages, schedule.outputs, arguments)
    formulas = _inlined_formulas(schedule)
    kept = check_placement(formulas, on_gpu)
    check_needs(formulas, arguments)
    check_device(formulas, on_gpu)
    builder = _Builder(formulas, kept)
    scope = _Scope({tensor: _Storage(tensor, whole(tensor.shape)) for tensor in arguments}, {}, ())
    boxes = {stage: whole(stage.op.tensor.shape) for stage in builder.formulas}
    roots = {stage: box for stage, box in boxes.items() if stage.attachment is None}
    scope = scope.with_buffers({stage: boxes[stage] for stage in builder.stored_with(roots)})
    body = builder.produce(roots, scope, NOTHING, as_grids=on_gpu)
    return Function(name, tuple(arguments), tuple(sizes), body)


def _inlined_formulas(schedule: Schedule) -> dict[Stage, Expr]:
    """The formula of each stage that keeps its loops and whose result is used."""
    inlined: dict[Buffer, tuple[Stage, Expr]] = {}

    def expand(load: Load) -> Expr:
        if load.buffer not in inlined:
            return load
        stage, formula = inlined[load.buffer]
        return substitute(formula, dict(zip(stage.op.axis, load.operands, strict=True)))

    formulas = {}
    for stage in schedule.stages:
        assert stage.op.body is not None
        formula = load_rewriter(expand)(stage.op.body)
        if stage.is_inlined:
            inlined[stage.op.tensor] = stage, formula
        else:
            formulas[stage] = formula
    used: set[Buffer] = set(schedule.outputs)
    for stage in reversed(list(formulas)):
        if stage.op.tensor in used:
            used |= formulas[stage].buffers
        else:
            del formulas[stage]
    return formulas


@dataclass(frozen=True, eq=False)
class _Storage:
    """The buffer that holds a box of a tensor."""

    buffer: Buffer
    box: Box
    memory: str = "global"

    def element(self, indices: Iterable[Expr]) -> Load:
        pairs = zip(indices, self.box, strict=True)
        return Load(self.buffer, tuple(position - span.start for position, span in pairs))


@dataclass(frozen=True, eq=False)
class _Scope:
    """What the enclosing loops have set up."""

    storage: Mapping[Buffer, _Storage]
    regions: Mapping[Buffer, tuple[Box, ...]]  # found at enclosing loops, outermost first
    streams: tuple[Stream, ...]
    threads: frozenset[Var] = frozenset()  # the variables of the loops that are bound to threads

    def with_buffers(self, boxes: Mapping[Stage, Box]) -> _Scope:
        new: dict[Buffer, _Storage] = {
            stage.op.tensor: _Storage(_buffer_for(stage, box), box, _scope_of(stage))
            for stage, box in boxes.items()
        }
        return replace(self, storage={**new, **self.storage})

    def bounds(self, tensor: Buffer) -> tuple[Box, ...]:
        return whole(tensor.shape), *self.regions.get(tensor, ())


def _buffer_for(stage: Stage, box: Box) -> Buffer:
    # A run-time extent with a small bound takes that, which keeps strides constant.
    bounds = [index.of(span.extent).high for span in box]
    pairs = zip(box, bounds, strict=True)
    shape = tuple(int(bound) if bound <= _MOST_FIXED_EXTENT else s.extent for s, bound in pairs)
    strides: list[Size] = []
    stride: Size = 1
    for dimension in reversed(range(len(shape))):
        if dimension in stage.alignments:
            factor, offset = stage.alignments[dimension]
            stride = index.plain(stride + (offset - stride) % factor)
        strides.insert(0, stride)
        stride = index.product([stride, shape[dimension]])
    return Buffer(stage.name, shape, stage.op.tensor.dtype, tuple(strides))


def _scope_of(stage: Stage) -> str:
    """Who can reach its buffer, whichever scope was asked for."""
    return "shared" if stage.is_shared else "local" if stage.attachment else "global"


def _memory_for(stage: Stage) -> Memory:
    if not stage.is_shared:
        return Memory.STACK
    return Memory.WARP if stage.scope == "warp" else Memory.BLOCK


class _Builder:
    def __init__(self, formulas: dict[Stage, Expr], kept: dict[Stage, Stage]) -> None:
        self.kept = kept
        self.formulas = formulas = with_hosts_first(formulas, kept)
        self.readings: dict[Buffer, Callable[[Load], Expr]] = {
            stage.op.tensor: intrinsic.read
            for stage in formulas
            for intrinsic in stage.intrinsics.values()
            if intrinsic.read
        }
        self.attached: dict[tuple[Stage, Axis], list[Stage]] = defaultdict(list)
        for stage in formulas:
            if stage.attachment is not None:
                self.attached[stage.attachment].append(stage)

    def stored_with(self, stages: Collection[Stage]) -> list[Stage]:
        """Those whose buffers are allocated where these stages are computed."""
        hosted = [self.kept[stage] for stage in stages if stage in self.kept]
        return [*hosted, *(stage for stage in stages if stage not in self.kept.values())]

    def produce(
        self, boxes: Mapping[Stage, Box], scope: _Scope, readers: Stmt, as_grids: bool = False
    ) -> Stmt:
        """Compute a box of each stage, and then run `readers`."""
        nests = [self.loops(Nest.over(stage, box), scope) for stage, box in boxes.items()]
        result = block([*(map(Grid, nests) if as_grids else nests), readers])
        for stage in reversed(self.stored_with(boxes)):
            if (buffer := scope.storage[stage.op.tensor].buffer) is not stage.op.tensor:
                result = Allocate(buffer, result, _memory_for(stage), 0, stage.is_double_buffered)
        return result

    def loops(self, nest: Nest, scope: _Scope, initialising: bool = False) -> Stmt:
        """Everything from this point of the nest inwards."""
        stage = nest.tree.stage
        remaining = stage.leaves[nest.depth :]
        if not remaining:
            return self.store(nest, scope, initialising)
        if initialising and remaining[0].is_reduction:
            return self.loops(nest.opened(0), scope, initialising)
        is_first_reduction = not any(leaf.is_reduction for leaf in stage.leaves[: nest.depth])
        if remaining[0].is_reduction and is_first_reduction:
            return block([self.loops(nest, scope, True), self.next_loop(nest, scope, False)])
        return self.next_loop(nest, scope, initialising)

    def next_loop(self, nest: Nest, scope: _Scope, initialising: bool) -> Stmt:
        stage = nest.tree.stage
        axis = stage.leaves[nest.depth]
        kind, extent = stage.kinds.get(axis, LoopKind.SERIAL), nest.extent(axis)
        if kind is LoopKind.UNROLLED and index.of(extent).high > MOST_UNROLLED:
            reason = f"its extent, {extent}, may exceed {MOST_UNROLLED}. Split it first"
            stage.refuse(f"unroll({axis})", reason)

        def inside(position: Size) -> _Scope:
            streams = tuple(stream.within_loop(position, extent) for stream in scope.streams)
            threads = index.of(position).variables if kind in THREAD_KINDS else frozenset()
            return replace(scope, streams=streams, threads=scope.threads | threads)

        def loop(count: Size, split: Split | None = None) -> Stmt:
            if count == 0:
                return NOTHING
            # An intrinsic finds its operands by their loops, so it needs even those of one step.
            is_kept = count != 1 or (
                kind in (LoopKind.VECTOR, LoopKind.UNROLLED) and stage.intrinsics
            )
            position = Var(axis.name, count) if is_kept else 0
            inner = nest.opened(position).in_full_tile(split) if split else nest.opened(position)
            body = self.enter(inner, inside(position), initialising)
            if not isinstance(position, Var):
                return body
            if axis not in stage.intrinsics:
                return For(position, kind, body)
            scopes = {storage.buffer: storage.memory for storage in scope.storage.values()}
            return tensorized(For(position, kind, body), stage.intrinsics[axis], scopes)

        # A plain loop over tiles stops short of the partial one, so that it needs no test.
        split = nest.tree.made_by.get(axis)
        if isinstance(split, Split) and axis is split.outer and kind is LoopKind.SERIAL:
            if nest.tree.is_peeled(split) and nest.may_overrun(split):
                count = nest.full_tiles(split)
                last = self.last_tile(nest.opened(count), split, inside(count), initialising)
                return block(
                    [loop(count, split), branch(index.less(0, nest.leftover(split)), last)]
                )
        return loop(extent)

    def last_tile(self, nest: Nest, split: Split, scope: _Scope, initialising: bool) -> Stmt:
        def tile(extent: Size, start: Size = 0) -> Stmt:
            return self.peel(nest.in_last_tile(split, extent, start), scope, initialising)

        leftover = index.of(nest.leftover(split))
        stage = nest.tree.stage
        is_tile = stage.kinds.get(split.inner) is LoopKind.UNROLLED or (
            stage.leaves[nest.depth] is split.inner
            and self.attached.get((stage, stage.leaves[nest.depth - 1]))
        )
        if not (is_tile and leftover.variables and 1 <= leftover.high <= _MOST_REMAINDERS):
            return tile(index.plain(leftover))
        if split.tail == "halve":
            pieces = [1 << shift for shift in reversed(range(int(leftover.high).bit_length()))]
            return block(
                branch(leftover // piece % 2 > 0, tile(piece, leftover // (2 * piece) * 2 * piece))
                for piece in pieces
            )
        result = tile(int(leftover.high))
        for extent in reversed(range(1, int(leftover.high))):
            result = branch(index.equal(leftover, extent), tile(extent), result)
        return result

    def enter(self, nest: Nest, scope: _Scope, initialising: bool) -> Stmt:
        """The body of the loop that has just been opened."""
        # Guards come first, or a position beyond the end would pass for the last tile.
        needs = [] if initialising else [self.relocated(test, scope) for test in nest.new_needs()]
        tests = nest.new_guards() + needs
        return branch(arithmetic.all_of(tests), self.peel(nest, scope, initialising))

    def peel(self, nest: Nest, scope: _Scope, initialising: bool) -> Stmt:
        if split := next(nest.tails_to_peel(), None):
            is_full = Position(nest).relative(split.outer) < nest.full_tiles(split)
            full = self.peel(nest.in_tested_full_tile(split), scope, initialising)
            return branch(is_full, full, self.last_tile(nest, split, scope, initialising))
        if initialising:
            return self.loops(nest, scope, True)
        stage, body = nest.tree.stage, self.with_producers(nest, scope)
        # A GPU's threads must stay in one copy, to meet at its barriers.
        is_marked = stage.leaves[nest.depth - 1] in stage.partitioned and not scope.threads
        return with_interior(body) if is_marked and not nest.is_in_last_tile else body

    def with_producers(self, nest: Nest, scope: _Scope) -> Stmt:
        stage = nest.tree.stage
        axis = stage.leaves[nest.depth - 1]
        producers = self.attached.get((stage, axis), [])
        requests = [request for request in stage.prefetches if request.axis is axis]
        boxes = self.regions(nest, scope) if producers or requests else {}
        streams = list(scope.streams)
        for request in requests:
            if request.tensor not in boxes or request.tensor not in scope.storage:
                reason = f"{request.tensor.name} must be computed before that loop and read in it"
                stage.refuse(f"prefetch({request.tensor.name}, {axis})", reason)
            stream = Stream.after(boxes[request.tensor], request)
            for loop in request.fused_in:
                stream = stream.within_loop(Position(nest).relative(loop), nest.extent(loop))
            streams.append(stream)
        fetches = [
            stream.fetch_share(scope.storage[stream.request.tensor].buffer)
            for stream in streams
            if stream.request.spread is axis
        ]
        regions = {tensor: (*scope.regions.get(tensor, ()), box) for tensor, box in boxes.items()}
        needed = {s: boxes[s.op.tensor] for s in producers if s.op.tensor in boxes}
        scope = replace(
            scope.with_buffers({s: boxes[s.op.tensor] for s in self.stored_with(needed)}),
            regions={**scope.regions, **regions},
            streams=tuple(stream for stream in streams if stream.request.spread is not axis),
        )
        return block([*fetches, self.produce(needed, scope, self.loops(nest, scope))])

    def regions(self, nest: Nest, scope: _Scope) -> dict[Buffer, Box]:
        """The box of each tensor that is read from this point inwards."""
        accesses: dict[Buffer, list[Access]] = defaultdict(list)

        def record(nest: Nest) -> None:
            position = Position(nest)
            formula, here = self.formulas[nest.tree.stage], substitution(position.axes())
            # A choice that protects no load from the tensor's ends leaves its region exact.
            safe = {here(load) for load in loads_in(formula) if rewrite.is_inside(load)}
            guards = position.pending_guards()
            free = set(position.free.values())
            for load, guard in guarded_loads(here(formula)):
                guard = arithmetic.TRUE if load in safe else guard
                accesses[load.buffer].append(
                    Access(load, arithmetic.all_of([guard, *guards]), free)
                )

        record(nest)
        axis = nest.tree.stage.leaves[nest.depth - 1]
        boxes: dict[Buffer, Box] = {}
        for stage in reversed(self.formulas):
            tensor, kept = stage.op.tensor, self.kept.get(stage)
            if kept and kept.op.tensor in accesses:
                accesses[tensor] += visits_for(
                    accesses[kept.op.tensor], stage, self.formulas[stage]
                )
            if tensor in accesses and is_inside(stage, nest.tree.stage, axis):
                if stage.is_shared:
                    accesses[tensor] = [a.by_any_of(scope.threads) for a in accesses[tensor]]
                boxes[tensor] = covering_box(accesses[tensor], scope.bounds(tensor))
                record(Nest.over(stage, boxes[tensor]))
        for request in nest.tree.stage.prefetches:
            if request.axis is axis and request.tensor in accesses:
                found = covering_box(accesses[request.tensor], scope.bounds(request.tensor))
                boxes.setdefault(request.tensor, found)
        return boxes

    def store(self, nest: Nest, scope: _Scope, initialising: bool) -> Stmt:
        stage = nest.tree.stage
        op, values = stage.op, Position(nest).axes()
        element = scope.storage[op.tensor].element(values[axis] for axis in op.axis)
        if initialising and op.reducer is not None:
            return Store(element, identity_of(op.reducer, element.dtype))
        value = self.relocated(substitute(self.formulas[stage], values), scope)
        return Store(element, combine(op.reducer, element, value) if op.reduce_axis else value)

    def relocated(self, value: Expr, scope: _Scope) -> Expr:
        """`value`, with each tensor read from the buffer that holds it here."""

        def read(load: Load) -> Expr:
            element = scope.storage[load.buffer].element(load.operands)
            return self.readings[load.buffer](element) if load.buffer in self.readings else element

        return load_rewriter(read)(value)
