"""Translates a kernel's statements. A kernel is `void name(context, buffers..., sizes...)`."""

from collections.abc import Mapping, Sequence

from tilewright import dtypes
from tilewright.backends.llvm.expressions import CONTEXT, RARELY, ExpressionWriter
from tilewright.backends.llvm.foreign import call_native, python_words
from tilewright.backends.llvm.operations import convert, intrinsic
from tilewright.backends.llvm.text import ModuleText, Signature, Value, literal
from tilewright.dtypes import INDEX
from tilewright.loops import arithmetic, calls, index
from tilewright.loops.arithmetic import TRUE
from tilewright.loops.expr import Buffer, Call, Expr, Var
from tilewright.loops.pauses import iterations_between_pauses
from tilewright.loops.rewrite import loads_in
from tilewright.loops.stmt import (
    THREADS,
    Allocate,
    Block,
    Evaluate,
    For,
    Function,
    If,
    LoopKind,
    Memory,
    Prefetch,
    Stmt,
    Store,
    While,
    own_expressions,
    statements_in,
)
from tilewright.loops.stops import with_early_stop
from tilewright.runtime.abi import Context
from tilewright.target import Machine

WORD = 8
_MOST_REDUCED_ADDRESSES = 8


def translate_kernel(
    function: Function,
    machine: Machine,
    extensions: frozenset[str] = frozenset(),
    imported: Mapping[str, Signature] | None = None,
    leaves_loops_to_llvm: bool = False,
) -> str:
    """LLVM gets only the `extensions` that the kernel asks for, or it would use others unasked."""
    module = new_module(machine)
    module.imported, module.leaves_loops_to_llvm = imported or {}, leaves_loops_to_llvm
    if extensions:
        features = ",".join(
            f"+{name}" for name in sorted(machine.vector_unit.features | extensions)
        )
        module.attributes += f' "target-features"="{features}"'
    writer = FunctionWriter(module, machine, function.name)
    parameters = writer.parameters([*function.buffers, *function.sizes])
    writer.bind(THREADS, writer.read(CONTEXT, Context.threads.offset, INDEX))
    writer.statement(function.body)
    writer.finish(f"void @{function.name}({CONTEXT}{parameters})")
    return str(module)


def new_module(machine: Machine) -> ModuleText:
    # Without the minimum width, LLVM cuts 512-bit vectors in two on CPUs that may prefer that.
    width = 8 * machine.vector_unit.vector_bytes
    return ModuleText(f'nounwind "min-legal-vector-width"="{width}" "tune-cpu"="{machine.cpu}"')


class FunctionWriter(ExpressionWriter):
    def __init__(self, module: ModuleText, machine: Machine, name: str) -> None:
        super().__init__(module, machine)
        self.name = name
        self.mask: Expr = TRUE

    def parameters(self, names: Sequence[Var | Buffer]) -> str:
        text = ""
        for named in names:
            is_buffer = isinstance(named, Buffer)
            value = Value(self.fresh("%p"), "ptr" if is_buffer else INDEX)
            self.bind(named, value)
            text += f", ptr noalias {value.name}" if is_buffer else f", {value}"
        return text

    def finish(self, signature: str) -> None:
        lines = [*self.stack_slots, *self.lines, "br label %done", "done:", "ret void"]
        body = "\n".join(line if line.endswith(":") else f"  {line}" for line in lines)
        self.module.definitions.append(f"define {signature} #0 {{\n{body}\n}}")

    def statement(self, statement: Stmt) -> None:
        match statement:
            case Block():
                for child in statement.statements:
                    self.statement(child)
            case Store():
                self.store(statement.element, statement.value, self.mask)
            case For(kind=LoopKind.VECTOR):
                self.lane = statement.variable
                self.statement(statement.body)
                self.lane = None
            case For(kind=LoopKind.PARALLEL):
                self.launch(statement)
            case For() if self.lane is None:  # or each lane might stop elsewhere
                loop, stop = with_early_stop(statement)
                self.loop(loop, literal(0), self.value(stop))
            case For():
                self.loop(statement, literal(0), self.value(index.of(statement.extent)))
            case If() if self.lane in statement.condition.variables:
                self.masked(statement.condition, statement.body)
                self.masked(arithmetic.logical_not(statement.condition), statement.otherwise)
            case If():
                self.branch(statement)
            case Allocate():
                self.allocate(statement)
            case Prefetch():
                # A read, into the level 2 cache, of data.
                hints = [literal(hint, "int32") for hint in (0, 2, 1)]
                self.call("llvm.prefetch.p0", self.address(statement.element), *hints)
            case While():
                self.repeat(statement)
            case Evaluate(value, result) if calls.is_foreign(value):
                self.call_out(value, result)
            case Evaluate():
                self.value(statement.value, self.mask)

    def call_out(self, call: Call, result: Expr | None) -> None:
        if calls.callee_of(call).convention in (calls.Convention.PURE, calls.Convention.EXTERN):
            value = call_native(self, call, list(map(self._argument, call.operands)), result)
        else:
            value = self._call_python(call)
        if result is not None:
            start = calls.start_of(result)
            self.do(f"store {convert(self, value, start.dtype)}, {self.address(start)}, align 1")
        self.loaded.clear()

    def _argument(self, operand: Expr) -> Value:
        if not calls.is_place(operand):
            return self.value(operand)
        pointer = self.address(start := calls.start_of(operand))
        if operand.function != calls.VECTOR:
            return pointer
        vector = Value("", start.dtype, int(operand.operands[1].low))
        return self.let(f"load {vector.type}, {pointer}, align 1", vector.dtype, vector.lanes)

    def _call_python(self, call: Call) -> Value:
        words = self.words(values := python_words(self, call, self._argument))
        function = self.read(CONTEXT, Context.device.offset, "ptr")
        error = self.let(f"call i64 {function.name}({CONTEXT}, {words}, i64 {len(values)})", INDEX)
        self._leave_on(error, self.fresh("returned"))
        return self.read(words, 0, "int64")

    def words(self, values: Sequence[Value]) -> Value:
        """An array that holds them. All requests share its memory, so the stack stays small."""
        array = Value(f"%words{len(values)}", "ptr")
        if (slot := f"{array.name} = alloca [{len(values)} x i64]") not in self.stack_slots:
            self.stack_slots.append(slot)
        for number, value in enumerate(values):
            self.write(array, number * WORD, value)
        return array

    def masked(self, condition: Expr, body: Stmt) -> None:
        outer, self.mask = self.mask, arithmetic.all_of([self.mask, condition])
        self.statement(body)
        self.mask = outer

    def branch(self, statement: If) -> None:
        test, label = self.value(statement.condition, self.mask), self.fresh("if")
        lines = [f"br {test}, label %{label}.then, label %{label}.else"]
        for side, body in (("then", statement.body), ("else", statement.otherwise)):
            with self.nested_level() as inside:
                self.statement(body)
            lines += [f"{label}.{side}:", *inside, f"br label %{label}.end"]
        self.do(*lines, f"{label}.end:")

    def loop(self, loop: For, start: Value, stop: Value) -> None:
        label = self.fresh("loop")
        with self.nested_level() as body:
            counter = Value(f"%{label}.i", INDEX)
            self.bind(loop.variable, self.opaque(counter) if self._is_sprawling(loop) else counter)
            self.statement(loop.body)
            del self.bindings[loop.variable]
        runs = self.binary("icmp slt", start, stop)
        self.do(f"br {runs}, label %{label}.enter, label %{label}.end", f"{label}.enter:")
        if (stretch := iterations_between_pauses(loop)) is None:
            self._iterate(label, start, stop, body, "end")
        else:
            first = Value(f"%{label}.first", INDEX)
            sources = f"[{start.name}, %{label}.enter], [%{label}.next, %{label}.paused]"
            self.do(f"br label %{label}.stretch", f"{label}.stretch:")
            self.do(f"{first.name} = phi i64 {sources}")
            self.pause()
            last = intrinsic(self, "smin", self.binary("add", first, literal(stretch)), stop)
            self._iterate(label, first, last, body, "paused")
            more = self.binary("icmp ne", last, stop)
            self.do(f"br {more}, label %{label}.stretch, label %{label}.end", f"{label}.end:")

    def _is_sprawling(self, loop: For) -> bool:
        """Whether LLVM should not see how its addresses advance. Its strength reduction would try
        each way to share registers among them, which takes over half of its time and gains nothing.
        """
        if self.module.leaves_loops_to_llvm:
            return False  # its vectoriser must see them
        inner_loops = (s for s in statements_in(loop.body) if isinstance(s, For))
        if any(inner.kind is not LoopKind.VECTOR for inner in inner_loops):
            return False  # it works on innermost loops only
        stores = [s for s in statements_in(loop.body) if isinstance(s, Store)]
        loads = {s.element for s in stores}.union(*(loads_in(s.value) for s in stores))
        is_register_tile = all(loop.variable not in store.element.variables for store in stores)
        moving = sum(loop.variable in load.variables for load in loads)
        return not is_register_tile and moving > _MOST_REDUCED_ADDRESSES

    def _iterate(self, label: str, start: Value, stop: Value, body: list[str], then: str) -> None:
        self.do(
            f"br label %{label}.begin",
            f"{label}.begin:",
            f"br label %{label}",
            f"{label}:",
            f"%{label}.i = phi i64 [{start.name}, %{label}.begin], [%{label}.next, %{label}.latch]",
            *body,
            f"br label %{label}.latch",
            f"{label}.latch:",
            f"%{label}.next = add nuw nsw i64 %{label}.i, 1",
            f"%{label}.more = icmp ne i64 %{label}.next, {stop.name}",
            f"br i1 %{label}.more, label %{label}, label %{label}.{then}",
            f"{label}.{then}:",
        )

    def pause(self) -> None:
        """Leave if the alarm is due, and the runtime then says to stop."""
        label, alarm = self.fresh("pause"), self.read(CONTEXT, Context.alarm.offset, "ptr")
        flag = self.let(f"load volatile i64, {alarm}", INDEX)
        is_due = self.binary("icmp ne", flag, literal(0))
        self.do(f"br {is_due}, label %{label}, label %{label}.end, {RARELY}", f"{label}:")
        attend = self.read(CONTEXT, Context.attend.offset, "ptr")
        self._leave_on(self.let(f"call i64 {attend.name}({CONTEXT})", INDEX), f"{label}.end")

    def _leave_on(self, error: Value, otherwise: str) -> None:
        has_failed = self.binary("icmp ne", error, literal(0))
        self.do(f"br {has_failed}, label %done, label %{otherwise}", f"{otherwise}:")

    def repeat(self, loop: While) -> None:
        label = self.fresh("while")
        with self.nested_level() as lines:
            test = self.value(loop.condition)
            self.do(f"br {test}, label %{label}.body, label %{label}.end", f"{label}.body:")
            self.pause()
            self.statement(loop.body)
        self.do(f"br label %{label}", f"{label}:", *lines, f"br label %{label}", f"{label}.end:")

    def allocate(self, statement: Allocate) -> None:
        buffer = statement.buffer
        if statement.memory is Memory.STACK:
            pointer = Value(self.fresh("%stack"), "ptr")
            size = buffer.length * dtypes.byte_width(buffer.dtype)
            self.stack_slots.append(f"{pointer.name} = alloca [{size} x i8], align 64")
            self.on_stack.add(buffer)
        else:
            if statement.memory is Memory.SHARED:
                area = self.read(CONTEXT, Context.shared_scratch.offset, "ptr")
            else:
                stride = self.read(CONTEXT, Context.thread_scratch_stride.offset, INDEX)
                areas = self.read(CONTEXT, Context.thread_scratch.offset, "ptr")
                area = self.element_pointer(
                    areas, self.binary("mul", Value("%thread", INDEX), stride)
                )
            pointer = self.element_pointer(area, self.value(index.of(statement.offset)))
        self.bind(buffer, pointer)
        self.statement(statement.body)
        del self.bindings[buffer]

    def launch(self, loop: For) -> None:
        """Move the loop into a task, and hand it to the pool with the values that it uses."""
        used: set[Var | Buffer] = set()
        for statement in statements_in(loop.body):
            for expression in own_expressions(statement):
                used |= expression.variables | expression.buffers
        # A checked load also asks whether its buffer is empty.
        used.update(*(index.of(b.length).variables for b in used if isinstance(b, Buffer)))
        captured = [named for named in self.bindings if named in used]
        values = [self.bindings[named][0] for named in captured]
        task = f"{self.name}.{self.fresh('task')}"
        self._define_task(task, loop, captured, values)
        closure = Value(self.fresh("%closure"), "ptr")
        self.stack_slots.append(f"{closure.name} = alloca [{len(values)} x i64]")
        for number, value in enumerate(values):
            self.write(closure, number * WORD, value)
        count = self.value(index.of(loop.extent))
        parallel = self.read(CONTEXT, Context.parallel.offset, "ptr")
        self.do(f"call void {parallel.name}({CONTEXT}, ptr @{task}, {closure}, {count})")
        # What follows must not compute addresses from the results of tasks that have stopped.
        self._leave_on(self.read(CONTEXT, Context.error.offset, INDEX), self.fresh("joined"))
        self.loaded.clear()

    def _define_task(
        self, task: str, loop: For, captured: list[Var | Buffer], values: list[Value]
    ) -> None:
        # Only parameters can be marked noalias, so the task unpacks its closure into a call.
        share = "i64 %begin, i64 %end, i64 %thread"
        body = FunctionWriter(self.module, self.machine, task)
        parameters = body.parameters(captured)
        body.loop(loop, Value("%begin", INDEX), Value("%end", INDEX))
        body.finish(f"internal void @{task}.body({CONTEXT}, {share}{parameters})")
        entry = FunctionWriter(self.module, self.machine, task)
        closure = Value("%closure", "ptr")
        unpacked = [entry.read(closure, n * WORD, value.dtype) for n, value in enumerate(values)]
        entry.do(f"call void @{task}.body({', '.join(map(str, [CONTEXT, share, *unpacked]))})")
        entry.finish(f"internal void @{task}({CONTEXT}, {closure}, {share})")
