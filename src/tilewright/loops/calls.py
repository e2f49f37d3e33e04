"""Calls of code from outside the compiler: LLVM's intrinsics, a user's C or LLVM text, and Python.

Such a call is a `Call` whose function is its convention and its name, as in "extern gemv". One that
is a pure function of scalars may stand in any expression. Any other is the whole value of an
`Evaluate`, and may take the operands that are made here.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple, TypeGuard

from tilewright.dtypes import INDEX
from tilewright.loops import index
from tilewright.loops.expr import Call, Expr, Load, Shape

# The first operand of each is the element where it starts. A vector's other one is its width, and
# an array's others are its shape and then its strides.
POINTER, CONST_POINTER, ARRAY, CONST_ARRAY = "pointer", "const_pointer", "array", "const_array"
VECTOR = "vector"
PLACES = (POINTER, CONST_POINTER, ARRAY, CONST_ARRAY, VECTOR)
ADDRESS = "uint64"  # their type
BITCAST = ".bitcast"  # as a pure function, between vectors of any widths


class Convention(Enum):
    PURE = "pure"
    EXTERN = "extern"
    PYTHON = "python"  # of a registered function
    BACKEND = "backend"  # of a back end's `run`


class Callee(NamedTuple):
    convention: Convention
    name: str

    def __call__(self, arguments: Sequence[Expr], dtype: str) -> Call:
        return Call(f"{self.convention.value} {self.name}", tuple(arguments), dtype)


def is_foreign(value: Expr) -> TypeGuard[Call]:
    return isinstance(value, Call) and " " in value.function and not is_text(value)


def callee_of(call: Call) -> Callee:
    convention, name = call.function.split(" ", 1)
    return Callee(Convention(convention), name)


def text(content: str) -> Call:
    return Call(json.dumps(content), (), INDEX)


def is_text(value: Expr) -> TypeGuard[Call]:
    return isinstance(value, Call) and value.function.startswith('"')


def text_of(value: Call) -> str:
    return json.loads(value.function)


def pointer(start: Load, is_writable: bool) -> Call:
    return Call(POINTER if is_writable else CONST_POINTER, (start,), ADDRESS)


def array(start: Load, shape: Shape, strides: Shape, is_writable: bool) -> Call:
    sizes = map(index.of, (*shape, *strides))
    return Call(ARRAY if is_writable else CONST_ARRAY, (start, *sizes), ADDRESS)


def vector(start: Load, lanes: int) -> Call:
    return Call(VECTOR, (start, index.of(lanes)), ADDRESS)


def is_place(value: Expr) -> TypeGuard[Call]:
    return isinstance(value, Call) and value.function in PLACES


def start_of(place: Expr) -> Load:
    """`place` may also be a single element."""
    start = place.operands[0] if is_place(place) else place
    assert isinstance(start, Load)
    return start


def elements_written(value: Expr, result: Expr | None) -> list[Load]:
    places = [x for x in value.operands if is_place(x) and x.function in (POINTER, ARRAY)]
    return [start_of(place) for place in (*places, result) if place is not None]
