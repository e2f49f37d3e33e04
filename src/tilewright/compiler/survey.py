"""Finds what a user's kernel needs beyond its loops, and refuses what is another back end's."""

from dataclasses import dataclass, replace

from tilewright.compiler.code import Lowered
from tilewright.errors import ScheduleError
from tilewright.loops import calls
from tilewright.loops.calls import Convention
from tilewright.loops.checks import with_numbered_messages
from tilewright.loops.rewrite import subexpressions
from tilewright.loops.stmt import (
    Allocate,
    Evaluate,
    Function,
    Pragma,
    Stmt,
    map_children,
    own_expressions,
    statements_in,
)
from tilewright.schedule.stage import is_device_scope
from tilewright.target import Machine

_IMPORTS = {"import_c": "c", "import_llvm": "llvm"}


@dataclass(frozen=True, eq=False)
class Survey:
    function: Function  # without pragmas, and with its checks numbered
    messages: tuple[str, ...] = ()
    imports: tuple[tuple[str, str], ...] = ()  # each is a language and a source
    needs_llvm: bool = False  # for its imports, or for a call of one of LLVM's intrinsics
    callbacks: tuple[str, ...] = ()
    has_effects: bool = False  # whether some call is a statement of its own


def surveyed(lowered: Lowered, machine: Machine) -> Survey:
    if not lowered.is_users:
        return Survey(lowered.function)
    imports: dict[tuple[str, str], None] = {}

    def visit(statement: Stmt) -> Stmt:
        match statement:
            case Pragma(name, str(source)) if name in _IMPORTS:
                imports[_IMPORTS[name], source] = None
                return visit(statement.body)
            case Pragma(name):
                raise ScheduleError(
                    f"The target {machine.target} has no use for the pragma {name!r} as it stands. "
                    f"{' and '.join(_IMPORTS)} take a source, and an accelerator's need its target."
                )
            case Allocate(buffer, scope=scope) if is_device_scope(scope):
                raise ScheduleError(
                    f"{buffer.name} is in {scope!r} memory, which the target {machine.target} "
                    "lacks. Build for the accelerator that has it, or use 'local'."
                )
        return map_children(statement, visit)

    function = replace(lowered.function, body=visit(lowered.function.body))
    function, messages = with_numbered_messages(function)
    statements = list(statements_in(function.body))
    values = (
        part
        for each in statements
        for root in own_expressions(each)
        for part in subexpressions(root)
    )
    callees = dict.fromkeys(calls.callee_of(value) for value in values if calls.is_foreign(value))
    native = (name for way, name in callees if way in (Convention.PURE, Convention.EXTERN))
    return Survey(
        function,
        messages,
        tuple(imports),
        bool(imports) or any(name.startswith("llvm.") for name in native),
        tuple(name for way, name in callees if way is Convention.PYTHON),
        any(isinstance(each, Evaluate) and calls.is_foreign(each.value) for each in statements),
    )
