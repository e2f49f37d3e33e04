"""Writes loop IR by hand, for what no formula can say: sorting, scattering, running totals.

    code = Code()
    total = code.variable(0.0)
    with code.loop(n) as i:
        code.store(total, total + x[i])
        code.store(y[i], total)

An expression reads memory whenever a statement uses it. `variable` keeps a value as it is now.
"""

from collections.abc import Iterator
from contextlib import contextmanager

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
        # For each open body, its statements, and the buffers that last from there to its end.
        self._bodies: list[list[Stmt | Buffer]] = [[]]

    def finish(self) -> Stmt:
        """Close the innermost body."""
        statements: list[Stmt] = []
        for item in reversed(self._bodies.pop()):
            statements = (
                [Allocate(item, block(statements))]
                if isinstance(item, Buffer)
                else [item, *statements]
            )
        return block(statements)

    def array(self, shape: Shape, dtype: str, name: str = "array") -> Array:
        """Uninitialised memory. Inside a parallel loop, each thread has its own."""
        array = Array(name, shape, dtype)
        self._bodies[-1].append(array)
        return array

    def variable(self, value: Operand, name: str = "variable") -> Load:
        cell = self.array((), arithmetic.expression(value).dtype, name)[()]
        self.store(cell, value)
        return cell

    def store(self, element: Expr, value: Operand) -> None:
        assert isinstance(element, Load)
        self._bodies[-1].append(Store(element, arithmetic.cast(value, element.dtype)))

    @contextmanager
    def loop(
        self, extent: Size, kind: LoopKind = LoopKind.SERIAL, name: str = "i"
    ) -> Iterator[Expr]:
        """The extent may depend on size variables alone. A vector loop may only hold stores."""
        variable = Var(name, extent)
        self._bodies.append([])
        yield variable
        body = self.finish()
        self._bodies[-1].append(For(variable, kind, body))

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
        self._bodies[-1].append(While(condition, body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._bodies.append([])
        yield
        body = self.finish()
        self._bodies[-1].append(branch(condition, body))
