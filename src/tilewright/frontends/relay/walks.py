"""Recursion without Python's stack, since a network is an expression thousands of levels deep."""

from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
# In place of calling another walk, a walk yields it, and is sent its result.
Walk: TypeAlias = Generator[Any, Any, T]


def run(walk: Walk[T]) -> T:
    stack: list[Walk[Any]] = [walk]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    return result
