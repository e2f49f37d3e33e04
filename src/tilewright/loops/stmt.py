"""Statements and functions of the loop IR.

    Function := name, buffers, size variables, Stmt
    Stmt     := Block(Stmt...) | For(variable, kind, Stmt) | While(condition, Stmt)
              | If(condition, Stmt, Stmt) | Allocate(buffer, Stmt) | Store(element, value)
              | Prefetch(element) | Evaluate(value, result) | Pragma(name, value, Stmt)

A program's entry point also has Invoke(kernel, elements, sizes), Define(size, value) and
Request(service, numbers, elements). Code for a GPU also has Grid(Stmt), Barrier,
Exchange(totals) and MatrixStep(sums, left, right).

A loop runs over its variable's own range. A vector loop is the IR's form of SIMD code: its
iterations run in lockstep, and a condition on its variable becomes a mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

from tilewright.loops import calls, index
from tilewright.loops.expr import Buffer, Const, Expr, Load, Size, Var
from tilewright.loops.rewrite import Rewrite, redirection, substitution


class LoopKind(Enum):
    SERIAL = "range"
    UNROLLED = "unrolled"
    VECTOR = "vectorized"
    PARALLEL = "parallel"
    INDEPENDENT = "independent"  # it could be parallel, but is too short for a CPU's threads
    VIRTUAL = "cthread"  # an accelerator interleaves its iterations; elsewhere they run in turn
    TENSOR_CORE = "tensorized"
    BLOCK_X = "blockIdx.x"
    BLOCK_Y = "blockIdx.y"
    BLOCK_Z = "blockIdx.z"
    THREAD_X = "threadIdx.x"
    THREAD_Y = "threadIdx.y"
    THREAD_Z = "threadIdx.z"


BLOCK_KINDS = (LoopKind.BLOCK_X, LoopKind.BLOCK_Y, LoopKind.BLOCK_Z)
THREAD_KINDS = (LoopKind.THREAD_X, LoopKind.THREAD_Y, LoopKind.THREAD_Z)
BOUND_KINDS = BLOCK_KINDS + THREAD_KINDS
# How many threads a run has. Any CPU kernel may use it to divide its work.
THREADS = Var("threads", start=1)


class Memory(Enum):
    STACK = "stack"
    THREAD = "thread scratch"
    SHARED = "shared scratch"
    BLOCK = "shared"  # among the threads of a GPU's block
    WARP = "warp"  # the same, but held in those threads' registers if that is possible


@dataclass(frozen=True, eq=False, slots=True)
class Block:
    statements: tuple[Stmt, ...] = ()


@dataclass(frozen=True, eq=False, slots=True)
class For:
    variable: Var
    kind: LoopKind
    body: Stmt

    @property
    def extent(self) -> Size:
        assert self.variable.extent is not None
        return index.plain(self.variable.extent)


@dataclass(frozen=True, eq=False, slots=True)
class While:
    condition: Expr
    body: Stmt


@dataclass(frozen=True, eq=False, slots=True)
class If:
    condition: Expr
    body: Stmt
    otherwise: Stmt


@dataclass(frozen=True, eq=False, slots=True)
class Allocate:
    """Gives `buffer` memory while `body` runs. `offset` counts bytes into the scratch area."""

    buffer: Buffer
    body: Stmt
    memory: Memory = Memory.STACK
    offset: Size = 0
    is_fetched_ahead: bool = False  # by one iteration of the enclosing loop, where that is possible
    scope: str = ""  # as hand-written loops name it, or that of an accelerator's own memory


@dataclass(frozen=True, eq=False, slots=True)
class Store:
    element: Load
    value: Expr


@dataclass(frozen=True, eq=False, slots=True)
class Prefetch:
    """A hint. The element may lie outside its buffer."""

    element: Load


@dataclass(frozen=True, eq=False, slots=True)
class Evaluate:
    """Computes a value for its effects: a check, or one of the calls of `loops/calls.py`."""

    value: Expr
    result: Expr | None = None  # the element, or the vector of them, that receives it


@dataclass(frozen=True, eq=False, slots=True)
class Pragma:
    """A note for the back end."""

    name: str
    value: object
    body: Stmt


@dataclass(frozen=True, eq=False, slots=True)
class Grid:
    """One launch on a GPU. Its bound loops say which block and thread does what."""

    body: Stmt


@dataclass(frozen=True, eq=False, slots=True)
class Barrier:
    """Waits for all threads of the block, and for their stores to its shared memory."""


@dataclass(frozen=True, eq=False, slots=True)
class Exchange:
    """Combines the totals of the threads along one index. Each of them receives the results."""

    totals: tuple[Load, ...]
    kind: LoopKind
    combine: Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]


@dataclass(frozen=True, eq=False, slots=True)
class MatrixStep:
    """One thread's part in a warp's 16x8x8 product. Each factor is the first of two neighbours."""

    sums: tuple[Load, ...]
    left: tuple[Load, ...]
    right: tuple[Load, ...]


@dataclass(frozen=True, eq=False, slots=True)
class Invoke:
    """Calls a kernel on the arrays that begin at `elements`. An error there ends the caller."""

    function: str
    elements: tuple[Load, ...]
    sizes: tuple[Expr, ...]
    step: int  # which of the program's steps it is


@dataclass(frozen=True, eq=False, slots=True)
class Define:
    """Gives a size its value, for the rest of the enclosing loop body or branch."""

    size: Var
    value: Expr


class Service(Enum):
    START = "start"  # (): starts the profiler's clock
    RESERVE = "reserve"  # (slot, bytes): lets a heap slot hold that much, and keeps its content
    SWAP = "swap"  # (slot, slot)
    SCRATCH = "scratch"  # (shared bytes, bytes for each thread)
    FAIL = "fail"  # (the number of a requirement, from 1)
    DEVICE = "device"  # (one of `abi.Command`, and what that takes)


@dataclass(frozen=True, eq=False, slots=True)
class Request:
    """Asks the runtime for something. A failure ends the caller."""

    service: Service
    numbers: tuple[Expr, ...]
    elements: tuple[Load, ...] = ()  # their addresses follow the numbers


class HeapBuffer(Buffer):
    """Whatever bytes a heap slot has at the moment."""

    def __init__(self, slot: int) -> None:
        super().__init__(f"heap{slot}", (0,), "uint8")
        self.slot = slot


class View(Buffer):
    """The bytes of another buffer, as elements of some type."""

    def __init__(self, source: Buffer, dtype: str) -> None:
        super().__init__(source.name, (0,), dtype)
        self.source = source


Stmt = (
    Block | For | While | If | Allocate | Store | Prefetch | Evaluate | Pragma
    | Grid | Barrier | Exchange | MatrixStep
    | Invoke | Define | Request
)  # fmt: skip
NOTHING = Block()


@dataclass(frozen=True, eq=False)
class Function:
    """Its buffers never overlap one that it writes. Scratch sizes are in bytes."""

    name: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[Var, ...]
    body: Stmt
    shared_scratch: Size = 0
    thread_scratch: Size = 0


def block(statements: Iterable[Stmt]) -> Stmt:
    flat: list[Stmt] = []
    for statement in statements:
        flat.extend(parts_of(statement))
    return flat[0] if len(flat) == 1 else Block(tuple(flat))


def branch(condition: Expr, body: Stmt, otherwise: Stmt = NOTHING) -> Stmt:
    if isinstance(condition, Const):
        return body if condition.value else otherwise
    return If(condition, body, otherwise)


def assignment(elements: Sequence[Load], values: Sequence[Expr]) -> Stmt:
    """Stores all the values as they were before the first store."""
    stores = list(map(Store, elements, values))
    if not any(
        e.buffer in later.buffers for n, e in enumerate(elements) for later in values[n + 1 :]
    ):
        return block(stores)
    cells = [Load(Buffer("next", (1,), element.dtype), (index.of(0),)) for element in elements]
    result = block([*map(Store, cells, values), *map(Store, elements, cells)])
    return allocating((cell.buffer for cell in cells), result)


def allocating(buffers: Iterable[Buffer], body: Stmt) -> Stmt:
    for buffer in reversed(list(buffers)):
        body = Allocate(buffer, body)
    return body


def children(statement: Stmt) -> tuple[Stmt, ...]:
    match statement:
        case Block():
            return statement.statements
        case If():
            return statement.body, statement.otherwise
        case For() | While() | Allocate() | Grid() | Pragma():
            return (statement.body,)
    return ()


def map_children(statement: Stmt, transform: Callable[[Stmt], Stmt]) -> Stmt:
    match statement:
        case Block():
            return block(map(transform, statement.statements))
        case If():
            return If(statement.condition, *map(transform, children(statement)))
        case For():
            return For(statement.variable, statement.kind, transform(statement.body))
        case While() | Allocate() | Grid() | Pragma():
            return replace(statement, body=transform(statement.body))
    return statement


def statements_in(root: Stmt) -> Iterator[Stmt]:
    pending = [root]
    while pending:
        statement = pending.pop()
        yield statement
        pending.extend(reversed(children(statement)))


def own_expressions(statement: Stmt) -> tuple[Expr, ...]:
    """The expressions of this statement, without those of the statements inside it."""
    match statement:
        case For():
            return (index.of(statement.extent),)
        case If() | While():
            return (statement.condition,)
        case Allocate():
            return (index.of(statement.offset),)
        case Store():
            return statement.element, statement.value
        case Prefetch():
            return (statement.element,)
        case Evaluate(value, result):
            return (value,) if result is None else (value, result)
        case Exchange():
            return statement.totals
        case Invoke():
            return statement.elements + statement.sizes
        case Define():
            return (statement.value,)
        case Request():
            return statement.numbers + statement.elements
        case MatrixStep():
            return statement.sums + statement.left + statement.right
    return ()


def parts_of(statement: Stmt) -> tuple[Stmt, ...]:
    return statement.statements if isinstance(statement, Block) else (statement,)


def buffers_in(root: Stmt) -> set[Buffer]:
    values = (value for statement in statements_in(root) for value in own_expressions(statement))
    return {buffer for value in values for buffer in value.buffers}


def elements_written(statement: Stmt) -> list[Load]:
    """By this statement itself. A call may also write what follows each of them."""
    match statement:
        case Store():
            return [statement.element]
        case Evaluate(value, result):
            return calls.elements_written(value, result)
    return []


def buffers_written(root: Stmt) -> set[Buffer]:
    return {element.buffer for s in statements_in(root) for element in elements_written(s)}


def map_expressions(statement: Stmt, rewrite: Rewrite) -> Stmt:
    """Rewrite a kernel's expressions, but not loop extents, which depend on sizes alone."""

    match statement:
        case Store():
            return Store(_element(statement.element, rewrite), rewrite(statement.value))
        case If():
            condition, sides = rewrite(statement.condition), children(statement)
            if isinstance(condition, Const):
                return map_expressions(sides[0 if condition.value else 1], rewrite)
            return If(condition, *(map_expressions(side, rewrite) for side in sides))
        case While():
            return While(rewrite(statement.condition), map_expressions(statement.body, rewrite))
        case Prefetch():
            return Prefetch(_element(statement.element, rewrite))
        case Evaluate(value, result):
            return Evaluate(rewrite(value), None if result is None else rewrite(result))
        case Request(service, numbers, elements):  # the places are in the caller's own terms
            return Request(service, tuple(map(rewrite, numbers)), elements)
        case Exchange():
            return replace(statement, totals=tuple(_element(e, rewrite) for e in statement.totals))
        case MatrixStep():
            parts = statement.sums, statement.left, statement.right
            return MatrixStep(*(tuple(_element(load, rewrite) for load in part) for part in parts))
    return map_children(statement, partial(map_expressions, rewrite=rewrite))


def _element(load: Load, rewrite: Rewrite) -> Load:
    result = rewrite(load)
    assert isinstance(result, Load)
    return result


def instantiate(loop: For, position: Size) -> Stmt:
    """The loop's body at one position."""
    return map_expressions(loop.body, substitution({loop.variable: position}))


def with_sizes(root: Stmt, sizes: Mapping[Var, Size]) -> Stmt:
    """With other values for some sizes, in the extents of loops and buffers too."""

    def visit(statement: Stmt) -> Stmt:
        match statement:
            case For(variable, kind) if (extent := sized(statement.extent)) != statement.extent:
                own = Var(variable.name, extent)
                statement = For(own, kind, instantiate(statement, own))
            case Allocate(old) if (shape := tuple(map(sized, old.shape))) != old.shape:
                new = Buffer(old.name, shape, old.dtype)
                statement = replace(
                    statement, buffer=new, body=redirected(statement.body, {old: new})
                )
        return map_children(statement, visit)

    def sized(size: Size) -> Size:
        return index.plain(rewrite(index.of(size)))

    rewrite = substitution(sizes)
    return map_expressions(visit(root), rewrite)


def redirected(root: Stmt, buffers: Mapping[Buffer, Buffer]) -> Stmt:
    """With other buffers in place of some."""
    return map_expressions(root, redirection(buffers))


def size_variables_in(root: Stmt) -> set[Var]:
    values: list[Size] = []
    for statement in statements_in(root):
        values += own_expressions(statement)
        values += statement.buffer.shape if isinstance(statement, Allocate) else ()
    return {v for value in values for v in index.of(value).variables if v.is_size}
