"""The back end: which layers it takes, and which parts of a kernel become programs."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from itertools import groupby
from typing import Any

from tilewright import te
from tilewright.backend import (
    Allocate,
    Backend,
    Block,
    Buffer,
    Error,
    For,
    If,
    Layer,
    Load,
    Pragma,
    Run,
    Schedule,
    Stmt,
    Store,
    Var,
    buffers_in,
    called,
    children,
    map_children,
)
from tilewright.vta import simulator
from tilewright.vta.allocation import allocated, refuse_unwritten
from tilewright.vta.assembly import assembled
from tilewright.vta.configuration import SCOPES, refuse_boards
from tilewright.vta.environment import ALU, DMA, GEMM, NOTHING, RESET, SKIPPED, get_env
from tilewright.vta.layers import schedule_for
from tilewright.vta.program import Program, program_from
from tilewright.vta.unrolling import Unroller

_PRAGMAS = (DMA, ALU, *SKIPPED)
_listed: ContextVar[list[Program] | None] = ContextVar("programs", default=None)


class Vta(Backend):
    factor_types = ("int8", "int8")

    def check_target(self, options: Mapping[str, str]) -> None:
        refuse_boards(options.get("model", "sim"))

    def implement(self, layer: Layer) -> Schedule | None:
        return schedule_for(layer, get_env())

    def lower(self, body: Stmt) -> Stmt:
        """Each stretch of the accelerator's work becomes one program. Loops of open extent stay."""
        outer: dict[Buffer, Allocate] = {}
        taken: set[Buffer] = set()

        def program(statement: Stmt) -> Stmt:
            own = buffers_in(statement) & outer.keys()
            for buffer in own & taken:
                raise Error(
                    f"{buffer.name} would have to stay on VTA's chip while the CPU works, or runs "
                    "a loop of open extent. Compute it further in, or make that extent constant."
                )
            taken.update(own)
            return self._program(statement, [outer[buffer] for buffer in own])

        def visit(statement: Stmt) -> Stmt:
            if _is_for_chip(statement) and buffers_in(statement):
                return program(statement)
            match statement:
                case Allocate(buffer, inner, scope=scope) if scope in SCOPES:
                    outer[buffer] = statement
                    return visit(inner)
                case Block(parts):
                    runs = ((flag, Block(tuple(run))) for flag, run in groupby(parts, _is_for_chip))
                    return Block(
                        tuple(
                            visit(run) if flag else map_children(run, visit) for flag, run in runs
                        )
                    )
                case Pragma(name) if name in _PRAGMAS:
                    raise Error(
                        f"The loops under {name} must have constant extents and tests. Split them."
                    )
            for buffer in () if children(statement) else buffers_in(statement) & outer.keys():
                raise Error(
                    f"{buffer.name} is on VTA's chip, where the CPU cannot reach it. Each stage "
                    f"that uses it needs the pragma {DMA} or {ALU}, or tensorize(axis, env.gemm) "
                    "on whole tiles."
                )
            return map_children(statement, visit)

        return visit(body)

    def _program(self, statement: Stmt, outer: Sequence[Allocate]) -> Stmt:
        configuration = get_env()._configuration
        unroller = Unroller(configuration, outer)
        steps = unroller.steps(statement, {})
        if not unroller.has_skipped:
            refuse_unwritten(steps)
        windows = list(unroller.windows.values())
        program = assembled(allocated(steps, configuration), windows, configuration)
        if (listed := _listed.get()) is not None:
            listed.append(program)
        runs = (Run(Load(w.buffer, (w.origin + w.low,)), w.high - w.low) for w in windows)
        return self.call(program.as_text(), *runs)

    def run(self, *arguments: Any) -> None:
        text, *arrays = arguments
        simulator.run(program_from(text), arrays)


def _is_for_chip(
    statement: Stmt, known: frozenset[Var] = frozenset(), is_marked: bool = False
) -> bool:
    """Whether it is all the accelerator's work, in loops and tests that are known now."""
    match statement:
        case For(variable) if isinstance(statement.extent, int):
            known |= {variable}
        case If(condition) if not condition.buffers and condition.variables <= known:
            pass
        case Allocate(scope=scope) if scope in SCOPES:
            pass
        case Pragma(name) if name in _PRAGMAS:
            is_marked = True
        case Block():
            pass
        case _ if call := called(statement):
            return call[0] in (GEMM, RESET, NOTHING)
        case _:
            return is_marked and isinstance(statement, Store)
    return all(_is_for_chip(child, known, is_marked) for child in children(statement))


def programs_of(schedule: Schedule, args: Sequence[Any]) -> list[Program]:
    token = _listed.set(programs := list[Program]())
    try:
        te.build(schedule, args, "vta")
    finally:
        _listed.reset(token)
    return programs


def lower(
    schedule: Schedule, args: Sequence[Any], name: str = "main", simple_mode: bool = False
) -> str:
    """The loops of a schedule, and then the instructions that they become."""
    programs = (
        f"# program {number}\n{each}" for number, each in enumerate(programs_of(schedule, args))
    )
    return "\n\n".join([te.lower(schedule, args, name), *programs])
