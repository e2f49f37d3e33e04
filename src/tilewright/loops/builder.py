"""Writes loop IR by hand, for what no formula can say: sorting, scattering, running totals.

    code = Code()
    total = code.variable(0.0)
    with code.loop(n) as i:
        code.store(total, total + x[i])
        code.store(y[i], total)

An expression reads memory whenever a statement uses it. `variable` keeps a value as it is now.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Buffer, Expr, Load, Operand, Shape, Size, Var
from tilewright.loops.stmt import (
    Allocate,
    For,
    LoopKind,
    Stmt,
    Store,
    While,
    block,
    branch,
)


class Array(Buffer):
    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> Load:
        positions = indices if isinstance(indices, tuple) else (indices,)
        return Load(self, tuple(arithmetic.cast(position, INDEX) for position in positions))


class Code:
    def __init__(self) -> None:
        # For each open body, its statements, and what encloses the rest of it from there on.
        self._bodies: list[list[Stmt | Callable[[Stmt], Stmt]]] = [[]]

    def finish(self) -> Stmt:
        """Close the innermost body."""
        statements: deque[Stmt] = deque()
        for item in reversed(self._bodies.pop()):
            if callable(item):
                statements = deque([item(block(statements))])
            else:
                statements.appendleft(item)
        return block(statements)

    def add(self, item: Stmt | Callable[[Stmt], Stmt]) -> None:
        """A statement, or a function that is given the rest of the open body."""
        self._bodies[-1].append(item)

    def array(self, shape: Shape, dtype: str, name: str = "array") -> Array:
        """Uninitialised memory. Inside a parallel loop, each thread has its own."""
        array = Array(name, shape, dtype)
        self.add(partial(Allocate, array))
        return array

    def variable(self, value: Operand, name: str = "variable") -> Load:
        cell = self.array((), arithmetic.expression(value).dtype, name)[()]
        self.store(cell, value)
        return cell

    def store(self, element: Expr, value: Operand) -> None:
        assert isinstance(element, Load)
        self.add(Store(element, arithmetic.cast(value, element.dtype)))

    @contextmanager
    def loop(
        self, extent: Size, kind: LoopKind = LoopKind.SERIAL, name: str = "i"
    ) -> Iterator[Expr]:
        """The extent may depend on size variables alone. A vector loop may only hold stores."""
        variable = Var(name, extent)
        self._bodies.append([])
        yield variable
        body = self.finish()
        self.add(For(variable, kind, body))

    @contextmanager
    def grid(self, shape: Shape, kind: LoopKind = LoopKind.SERIAL) -> Iterator[tuple[Expr, ...]]:
        """One loop over every position of a shape."""
        with self.loop(index.product(shape), kind) as position:
            yield index.unravel(position, shape)

    @contextmanager
    def count(self, start: Size, stop: Size) -> Iterator[Expr]:
        """A loop whose ends may come from data. `stop` is read anew in each iteration."""
        counter = self.variable(start, "counter")
        with self.repeat_while(counter < stop):
            yield counter
            self.store(counter, counter + 1)

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        self._bodies.append([])
        yield
        body = self.finish()
        self.add(While(condition, body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._bodies.append([])
        yield
        body = self.finish()
        self.add(branch(condition, body))
