"""Recursion on a stack of our own, since a formula or a network may be deeper than Python's.

A walk is a generator. Where a recursive function would call another, it yields that one's walk,
and is sent the result:

    def size(tree) -> Walk[int]:
        return 1 + sum((yield from each(map(size, tree.operands))))
"""

from collections.abc import Generator, Iterable
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

Walk: TypeAlias = Generator[Any, Any, T]


def walked(walk: Walk[T]) -> T:
    """Its result. An exception ends all the walks in progress; none can catch another's."""
    callers: list[Walk[Any]] = []
    result: Any = None
    while True:
        try:
            inner = walk.send(result)
        except StopIteration as end:
            if not callers:
                return end.value
            walk, result = callers.pop(), end.value
        else:
            callers.append(walk)
            walk, result = inner, None


def each(walks: Iterable[Walk[T]]) -> Walk[list[T]]:
    results = []
    for walk in walks:
        results.append((yield walk))
    return results
