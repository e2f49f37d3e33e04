"""Translates entry points, which the runtime calls as `void name(context, buffers[], sizes[])`."""

from collections.abc import Sequence
from importlib import resources
from string import Template

from tilewright.backends.llvm.expressions import CONTEXT
from tilewright.backends.llvm.functions import WORD, FunctionWriter, new_module
from tilewright.backends.llvm.text import Value, literal
from tilewright.dtypes import BOOL, INDEX
from tilewright.loops.expr import Buffer
from tilewright.loops.stmt import Define, Function, HeapBuffer, Invoke, Request, Service, Stmt, View
from tilewright.runtime.abi import OFFSETS, Context
from tilewright.target import Machine


def translate_entries(functions: Sequence[Function], machine: Machine) -> str:
    module = new_module(machine)
    services = resources.files(__package__).joinpath("services.ll").read_text(encoding="utf-8")
    module.definitions.append(Template(services).substitute(OFFSETS))
    buffers, sizes = Value("%buffers", "ptr"), Value("%sizes", "ptr")
    for function in functions:
        writer = _EntryWriter(module, machine, function.name)
        for number, buffer in enumerate(function.buffers):
            writer.bind(buffer, writer.read(buffers, number * WORD, "ptr"))
        for number, size in enumerate(function.sizes):
            writer.bind(size, writer.read(sizes, number * WORD, INDEX))
        writer.statement(function.body)
        writer.finish(f"void @{function.name}({CONTEXT}, {buffers}, {sizes})")
    return str(module)


class _EntryWriter(FunctionWriter):
    def statement(self, statement: Stmt) -> None:
        match statement:
            case Invoke():
                places, sizes = (
                    map(self.address, statement.elements),
                    map(self.value, statement.sizes),
                )
                self.call(statement.function, CONTEXT, *places, *sizes)
                self.serve("after_kernel", literal(statement.step))
            case Request(service=Service.DEVICE):
                words = [
                    *map(self.value, statement.numbers),
                    *map(self.address, statement.elements),
                ]
                self.serve("device", self.words(words), literal(len(words)))
            case Request():
                self.serve(statement.service.value, *map(self.value, statement.numbers))
            case Define():
                self.bind(statement.size, self.value(statement.value))
            case _:
                super().statement(statement)

    def serve(self, service: str, *arguments: Value) -> None:
        """Call a function of services.ll, and leave if it reports a failure."""
        failed = self.let(f"call i1 @{service}({', '.join(map(str, [CONTEXT, *arguments]))})", BOOL)
        label = self.fresh("next")
        self.do(f"br {failed}, label %done, label %{label}", f"{label}:")
        self.loaded.clear()

    def base(self, buffer: Buffer) -> tuple[Value, int]:
        if isinstance(buffer, View):
            return self.base(buffer.source)
        if not isinstance(buffer, HeapBuffer):
            return super().base(buffer)
        heap = self.read(CONTEXT, Context.heap.offset, "ptr")
        return self.read(heap, 2 * WORD * buffer.slot, "ptr"), len(self.levels) - 1
