"""The loop IR as text that reads like Python."""

from collections import Counter
from collections.abc import Iterator

from tilewright.loops import index
from tilewright.loops.expr import Buffer, Size, Var
from tilewright.loops.notation import format_expression
from tilewright.loops.stmt import (
    Allocate,
    Barrier,
    Block,
    Define,
    Evaluate,
    Exchange,
    For,
    Function,
    Grid,
    If,
    Invoke,
    MatrixStep,
    Memory,
    Pragma,
    Prefetch,
    Request,
    Stmt,
    Store,
    While,
    children,
    own_expressions,
)


def format_function(function: Function) -> str:
    printer = _Printer()
    parameters = [printer.declaration(buffer) for buffer in function.buffers]
    parameters += [printer.name(size) for size in function.sizes]
    header = f"def {function.name}({', '.join(parameters)}):"
    return "\n".join([header, *printer.indented(function.body)])


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Var | Buffer, str] = {}
        self.in_scope: Counter[str] = Counter()

    def name(self, named: Var | Buffer) -> str:
        """Its name, numbered if another thing in scope has the same."""
        if named not in self.names:
            self.in_scope[named.name] += 1
            count = self.in_scope[named.name]
            self.names[named] = named.name if count == 1 else f"{named.name}_{count}"
        return self.names[named]

    def forget(self, named: Var | Buffer) -> None:
        del self.names[named]
        self.in_scope[named.name] -= 1

    def text(self, *values: Size) -> str:
        return ", ".join(format_expression(index.of(value), self.name) for value in values)

    def declaration(self, buffer: Buffer) -> str:
        return f"{self.name(buffer)}: {buffer.dtype}[{self.text(*buffer.shape)}]"

    def indented(self, statement: Stmt) -> list[str]:
        return [f"    {line}" for line in list(self.lines(statement)) or ["pass"]]

    def lines(self, statement: Stmt) -> Iterator[str]:
        match statement:
            case Block():
                for child in statement.statements:
                    yield from self.lines(child)
            case For(variable=variable, kind=kind):
                yield f"for {self.name(variable)} in {kind.value}({self.text(statement.extent)}):"
                yield from self.indented(statement.body)
                self.forget(variable)
            case If(otherwise=otherwise):
                yield f"if {self.text(statement.condition)}:"
                yield from self.indented(statement.body)
                if children(otherwise) or not isinstance(otherwise, Block):
                    yield "else:"
                    yield from self.indented(otherwise)
            case While():
                yield f"while {self.text(statement.condition)}:"
                yield from self.indented(statement.body)
            case Define():
                yield f"{self.name(statement.size)} = {self.text(statement.value)}"
            case Request():
                yield f"{statement.service.value}({self.text(*own_expressions(statement))})"
            case Grid():
                yield "on the device:"
                yield from self.indented(statement.body)
            case Barrier():
                yield "barrier()"
            case MatrixStep():
                yield f"matrix_step({self.text(*own_expressions(statement))})"
            case Allocate(memory=memory):
                scope = statement.scope or ("" if memory is Memory.STACK else memory.value)
                yield self.declaration(statement.buffer) + f" in {scope} memory" * bool(scope)
                yield from self.lines(statement.body)
                self.forget(statement.buffer)
            case Store():
                yield f"{self.text(statement.element)} = {self.text(statement.value)}"
            case Evaluate(value, result):
                yield (
                    self.text(value)
                    if result is None
                    else f"{self.text(result)} = {self.text(value)}"
                )
            case Exchange():
                yield f"combine({self.text(*statement.totals)}) across {statement.kind.value}"
            case Pragma():
                yield f"with pragma({statement.name!r}):"
                yield from self.indented(statement.body)
            case Prefetch():
                yield f"prefetch({self.text(statement.element)})"
            case Invoke():
                yield f"{statement.function}({self.text(*statement.elements, *statement.sizes)})"
