"""What a package needs to add a back end. See docs/back-ends.md."""

from collections.abc import Mapping
from typing import Any

from tilewright.compiler.backend import Backend, Layer, Run
from tilewright.errors import Error
from tilewright.loops import calls
from tilewright.loops.expr import Buffer, Call, Const, Expr, Load, Var
from tilewright.loops.index import stride_of
from tilewright.loops.rewrite import substitute
from tilewright.loops.stmt import (
    Allocate,
    Block,
    Evaluate,
    For,
    If,
    LoopKind,
    Pragma,
    Stmt,
    Store,
    buffers_in,
    children,
    map_children,
)
from tilewright.runtime.memory import Array
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.evaluate import evaluate_expression
from tilewright.tensors.tensor import Tensor

__all__ = [
    "Allocate", "Backend", "Block", "Buffer", "Call", "Const", "Error", "Expr", "For",
    "If", "Layer", "Load", "LoopKind", "Pragma", "Run", "Schedule", "Stmt", "Store", "Tensor",
    "Var", "buffers_in", "called", "children", "evaluate", "map_children", "stride_of",
    "substitute",
]  # fmt: skip


def called(statement: Stmt) -> tuple[str, tuple[Expr, ...]] | None:
    """The name and the arguments of a `tir.call_extern`. A pointer is the element that it is at."""
    if not (isinstance(statement, Evaluate) and calls.is_foreign(call := statement.value)):
        return None
    arguments = (calls.start_of(x) if calls.is_place(x) else x for x in call.operands)
    return calls.callee_of(call).name, tuple(arguments)


def evaluate(value: Expr | int, variables: Mapping[Var, Any]) -> Array:
    """An expression that reads no memory, for numbers or NumPy arrays as its variables."""
    if isinstance(value, Expr) and (value.buffers or not value.variables <= variables.keys()):
        raise Error(f"{value} is not known until the kernel runs.")
    return evaluate_expression(value, variables)
