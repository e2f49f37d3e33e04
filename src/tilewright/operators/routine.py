"""Operators that are written as loops, because no formula can say them."""

from collections.abc import Callable
from typing import Any

from tilewright.loops.builder import Code
from tilewright.loops.expr import Shape
from tilewright.operators.operator import Kind, Operator
from tilewright.tensors.tensor import Operation, Routine, Tensor


class Filled(Tensor):
    """A routine's result, which it must write in full."""

    def __init__(self, shape: Shape, dtype: str) -> None:
        super().__init__("output", shape, dtype)
        self.op = Operation(self)


def routine(write: Callable[..., Filled]) -> Operator:
    """Make an operator of a function that takes a `Code`, then tensors, then attributes."""

    def formula(*tensors: Tensor, **attributes: Any) -> Tensor:
        code = Code()
        result = write(code, *tensors, **attributes)
        result.op = Routine(result, statement=code.finish(), inputs=tensors)
        return result

    return Operator(write.__name__, Kind.ROUTINE, formula)
