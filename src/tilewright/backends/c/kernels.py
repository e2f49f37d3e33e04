"""Translates thread programs to C.

A kernel takes its buffers and then its sizes. One that checks an index has one more of each: the
word that it reports a failure in, and the number of the program's step that it serves.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.backends.c.dialects import Dialect
from tilewright.backends.c.expressions import C_TYPES, ExpressionWriter, bare, c_type
from tilewright.backends.c.portable import in_terms_of_c
from tilewright.loops import index
from tilewright.loops.expr import Load
from tilewright.loops.gpu.kernels import ThreadProgram
from tilewright.loops.gpu.threads import is_shared
from tilewright.loops.gpu.vectors import VECTOR_BYTES
from tilewright.loops.stmt import (
    BLOCK_KINDS,
    BOUND_KINDS,
    Allocate,
    Barrier,
    Block,
    Evaluate,
    For,
    If,
    LoopKind,
    MatrixStep,
    Stmt,
    Store,
    While,
    buffers_written,
    instantiate,
    map_expressions,
    own_expressions,
    parts_of,
    statements_in,
)
from tilewright.loops.stops import ENDLESS, with_early_stop


def translate_kernels(programs: Sequence[ThreadProgram], dialect: Dialect) -> str:
    kernels = (_KernelWriter(dialect).kernel(program) for program in programs)
    return "\n".join([dialect.prelude, *kernels])


class _KernelWriter(ExpressionWriter):
    def kernel(self, program: ThreadProgram) -> str:
        dialect, (x, y, z) = self.dialect, program.block
        parameters = self._parameters(program)
        for kind, variable in program.indices.items():
            number = BOUND_KINDS.index(kind) % 3
            spelling = dialect.subgroup_index if program.is_one_subgroup else dialect.thread_index
            spelling = dialect.block_index if kind in BLOCK_KINDS else spelling
            position = spelling.format(number=number, letter="xyz"[number])
            self.line(f"const {c_type(variable)} {self.name(variable)} = {position};")
        for variable, value in program.coordinates.items():
            self.begin([value := in_terms_of_c()(value)])
            position = bare(self.value(value))
            self.line(f"const {c_type(variable)} {self.name(variable)} = {position};")
        body = map_expressions(program.function.body, in_terms_of_c())
        # OpenCL allows shared memory only in a kernel's outermost scope.
        shared = {
            s.buffer: s for s in statements_in(body) if isinstance(s, Allocate) and is_shared(s)
        }
        for allocation in shared.values():
            self._declare(allocation, dialect.shared)
        self.statement(body)
        header = (dialect.subgroup_header if program.is_one_subgroup else "") + dialect.header
        header = header.format(x=x, y=y, z=z, threads=math.prod(program.block))
        signature = f"{program.function.name}(\n    " + ",\n    ".join(parameters) + ") {"
        return "\n".join([header, signature, *self.lines, "}\n"])

    def _parameters(self, program: ThreadProgram) -> list[str]:
        function, pointer = program.function, self.dialect.pointer.format
        written = buffers_written(function.body)
        buffers = {
            self.name(buffer): ("" if buffer in written else "const ") + C_TYPES[buffer.dtype]
            for buffer in function.buffers
        }
        sizes = [self.name(size) for size in function.sizes]
        if program.may_fail:
            buffers["failure"] = "int"
            sizes.append("site")  # `step` is one of OpenCL's functions
        parameters = []
        for name, element in buffers.items():
            if self.dialect.has_offsets:
                parameters.append(f"{pointer(type='uchar')} {name}_memory, signed64 {name}_offset")
                start = f"(__global {element}*)({name}_memory + {name}_offset)"
                self.line(f"{pointer(type=element)} {name} = {start};")
            else:
                parameters.append(f"{pointer(type=element)} {name}")
        return parameters + [f"signed64 {name}" for name in sizes]

    @contextmanager
    def _braces(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def statement(self, statement: Stmt) -> None:
        self.begin(own_expressions(statement))
        match statement:
            case Block():
                for child in statement.statements:
                    self.statement(child)
            case Store():
                value = bare(self.value(statement.value))
                self.line(f"{self.element(statement.element)} = {value};")
            case For(kind=LoopKind.VECTOR):
                self._copy(statement)
            case For():
                self._loop(statement)
            case While():
                with self._braces("while (true)"):  # since the test may take statements of its own
                    self.line(f"if (!{self.value(statement.condition)}) break;")
                    self.statement(statement.body)
            case Evaluate():
                self.line(f"(void){self.value(statement.value)};")
            case If():
                with self._braces(f"if ({bare(self.value(statement.condition))})"):
                    self.statement(statement.body)
                if parts_of(statement.otherwise):
                    with self._braces("else"):
                        self.statement(statement.otherwise)
            case Allocate() if is_shared(statement):
                self.statement(statement.body)
            case Allocate():
                self._declare(statement)
                self.statement(statement.body)
            case Barrier():
                self.line(self.dialect.barrier)
            case MatrixStep():
                elements = (*statement.sums, *statement.left, *statement.right)
                self.line(f"matrix_step({', '.join(map(self.element, elements))});")

    def _declare(self, allocation: Allocate, qualifier: str = "") -> None:
        buffer = allocation.buffer
        array = f"{self.name(buffer)}[{max(index.of(buffer.length).high, 1)}]"
        alignment = f"__attribute__((aligned({VECTOR_BYTES})))"
        self.line(f"{qualifier}{C_TYPES[buffer.dtype]} {array} {alignment};")

    def _loop(self, loop: For) -> None:
        stop = index.of(loop.extent)
        if loop.extent == ENDLESS:
            loop, stop = with_early_stop(loop)
        extent, name = self.value(in_terms_of_c()(stop)), self.name(loop.variable)
        # A counter reaches one more than its greatest value.
        counter = c_type(loop.variable + 1)
        if loop.kind is not LoopKind.SERIAL:
            self.line("#pragma unroll")
        with self._braces(f"for ({counter} {name} = 0; {name} < {extent}; ++{name})"):
            self.statement(loop.body)

    def _copy(self, loop: For) -> None:
        first = instantiate(loop, 0)
        assert isinstance(first, Store) and isinstance(first.value, Load)
        self.begin(own_expressions(first))
        destination, source = (f"&{self.element(load)}" for load in (first.element, first.value))
        copy = self.dialect.vector_copy
        self.line(copy.format(lanes=loop.extent, destination=destination, source=source))
