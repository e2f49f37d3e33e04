"""Statements and functions of the loop IR.

    Function := name, buffers, size variables, Stmt
    Stmt     := Block(Stmt...) | For(variable, kind, Stmt) | If(condition, Stmt, Stmt)
              | Allocate(buffer, Stmt) | Store(element, value) | Prefetch(element)
              | Invoke(function, elements, sizes)

A loop runs over its variable's own range. A vector loop is the IR's form of SIMD code: its
iterations run in lockstep, and a condition on its variable becomes a mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum

from tilewright.loops import index
from tilewright.loops.expr import Buffer, Const, Expr, Load, Size, Var
from tilewright.loops.rewrite import Rewrite, substitution


class LoopKind(Enum):
    SERIAL = "range"
    UNROLLED = "unrolled"
    VECTOR = "vectorized"
    PARALLEL = "parallel"


class Memory(Enum):
    STACK = "stack"
    THREAD = "thread scratch"
    SHARED = "shared scratch"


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


@dataclass(frozen=True, eq=False, slots=True)
class Store:
    element: Load
    value: Expr


@dataclass(frozen=True, eq=False, slots=True)
class Prefetch:
    """A hint. The element may lie outside its buffer."""

    element: Load


@dataclass(frozen=True, eq=False, slots=True)
class Invoke:
    """Calls a kernel on the arrays that begin at `elements`. An error there ends the caller."""

    function: str
    elements: tuple[Load, ...]
    sizes: tuple[Expr, ...]


Stmt = Block | For | If | Allocate | Store | Prefetch | Invoke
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
        flat.extend(statement.statements if isinstance(statement, Block) else [statement])
    return flat[0] if len(flat) == 1 else Block(tuple(flat))


def branch(condition: Expr, body: Stmt, otherwise: Stmt = NOTHING) -> Stmt:
    if isinstance(condition, Const):
        return body if condition.value else otherwise
    return If(condition, body, otherwise)


def children(statement: Stmt) -> tuple[Stmt, ...]:
    match statement:
        case Block():
            return statement.statements
        case If():
            return statement.body, statement.otherwise
        case For() | Allocate():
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
        case Allocate():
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
        case If():
            return (statement.condition,)
        case Allocate():
            return (index.of(statement.offset),)
        case Store():
            return statement.element, statement.value
        case Prefetch():
            return (statement.element,)
        case Invoke():
            return statement.elements + statement.sizes
    return ()


def map_expressions(statement: Stmt, rewrite: Rewrite) -> Stmt:
    """Rewrite every expression but loop extents, which depend on size variables alone."""

    def element(load: Load) -> Load:
        result = rewrite(load)
        assert isinstance(result, Load)
        return result

    def visit(statement: Stmt) -> Stmt:
        match statement:
            case If():
                condition = rewrite(statement.condition)
                if isinstance(condition, Const):
                    return visit(statement.body if condition.value else statement.otherwise)
                return If(condition, visit(statement.body), visit(statement.otherwise))
            case Store():
                return Store(element(statement.element), rewrite(statement.value))
            case Prefetch():
                return Prefetch(element(statement.element))
            case Invoke():
                elements = tuple(map(element, statement.elements))
                return Invoke(statement.function, elements, tuple(map(rewrite, statement.sizes)))
        return map_children(statement, visit)

    return visit(statement)


def instantiate(loop: For, position: Size) -> Stmt:
    """The loop's body at one position."""
    return map_expressions(loop.body, substitution({loop.variable: position}))
