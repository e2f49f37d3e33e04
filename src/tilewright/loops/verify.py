"""Checks that a function is well formed. A failure is a fault in the compiler."""

from tilewright.dtypes import BOOL, INDEX
from tilewright.loops.expr import Buffer, Var
from tilewright.loops.printer import format_function
from tilewright.loops.stmt import (
    THREADS,
    Allocate,
    For,
    Function,
    If,
    LoopKind,
    Stmt,
    Store,
    While,
    children,
    own_expressions,
)


def verify(function: Function) -> None:
    def require(condition: bool, fault: str) -> None:
        if not condition:
            raise AssertionError(f"{fault} in:\n{format_function(function)}")

    def visit(statement: Stmt, scope: frozenset[Var | Buffer], loops: frozenset[LoopKind]) -> None:
        for value in own_expressions(statement):
            require(value.variables <= scope, "A variable is used outside its loop")
            require(value.buffers <= scope, "A buffer is used outside its allocation")
        match statement:
            case For(variable=variable, kind=kind):
                require(variable not in scope, "A loop reuses an enclosing loop's variable")
                if kind in (LoopKind.VECTOR, LoopKind.PARALLEL):
                    require(not loops & {kind, LoopKind.VECTOR}, "Loops are nested illegally")
                scope, loops = scope | {variable}, loops | {kind}
            case Allocate():
                require(LoopKind.VECTOR not in loops, "A vector loop allocates")
                scope |= {statement.buffer}
            case If() | While():
                require(statement.condition.dtype == BOOL, "A condition is not a bool")
            case Store(element=element):
                require(element.dtype == statement.value.dtype, "A store changes type")
                require(len(element.operands) == len(element.buffer.shape), "A rank is wrong")
                require(all(i.dtype == INDEX for i in element.operands), "An index is data")
        for child in children(statement):
            visit(child, scope, loops)

    visit(function.body, frozenset([*function.buffers, *function.sizes, THREADS]), frozenset())
