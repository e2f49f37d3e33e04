"""From a kernel's loops to object code."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.backends.c import zig
from tilewright.backends.llvm import objects
from tilewright.backends.llvm.functions import translate_kernel
from tilewright.backends.llvm.imports import signatures_in
from tilewright.backends.llvm.objects import Effort
from tilewright.compiler import codes
from tilewright.compiler.code import Kernel, Lowered
from tilewright.compiler.options import Options
from tilewright.compiler.survey import Survey, surveyed
from tilewright.errors import Error
from tilewright.hardware.instructions import extensions_for
from tilewright.loops.prepare import prepare
from tilewright.loops.printer import format_function
from tilewright.loops.stmt import NOTHING
from tilewright.schedule.amx import amx_product
from tilewright.schedule.instructions import dot_product
from tilewright.target import Machine
from tilewright.worker import Failed, Worker

_SHOWN_LINES = 4


def native_kernel(lowered: Lowered, options: Options) -> Kernel:
    machine = options.machine
    survey = surveyed(lowered, machine)
    products = [p for p in machine.dot_products if dot_product(p) in lowered.intrinsics]
    products += [p for p in machine.amx_products if amx_product(p) in lowered.intrinsics]
    prepared = prepare(survey.function, machine, has_words=bool(products))
    # A user's code may have any instruction of the target, and LLVM may be unable to find it.
    is_foreign = survey.needs_llvm
    extensions = machine.extensions if is_foreign else extensions_for(machine.vector_unit, products)
    imports = _as_llvm_text(survey, machine)
    signatures = signatures_in(imports) if imports else {}
    source = translate_kernel(prepared, machine, extensions, signatures, lowered.is_hand_written)
    options.dump("loops", lambda: format_function(lowered.function))
    options.dump("ll", lambda: source)
    is_plain = not (options.leaves_vectors_to_llvm or lowered.is_hand_written or imports)
    effort = Effort.TIDY if is_plain else Effort.FULL
    code = (
        _guarded(source, machine, effort, imports)
        if is_foreign
        else codes.object_code(source, machine, effort)
    )
    options.dump("asm", lambda: objects.assembly(source, machine, effort, imports))
    signature = replace(prepared, body=NOTHING)
    return Kernel(
        signature, code, lowered.operations, extensions, "cpu", survey.messages, survey.callbacks
    )


def _as_llvm_text(survey: Survey, machine: Machine) -> list[str]:
    features = machine.vector_unit.features | machine.extensions
    return [
        zig.llvm_text(source, machine.triple, features) if language == "c" else source
        for language, source in survey.imports
    ]


def _guarded(
    source: str, machine: Machine, effort: Effort, imports: Sequence[str]
) -> Callable[[], bytes]:
    """In another process, since LLVM ends its own if it cannot translate an intrinsic."""
    try:
        with Worker(objects.__name__) as worker:
            code = worker.call(math.inf, _object_code, source, machine, effort, imports)
    except Failed as failed:
        lines = [line for line in failed.failure.message.splitlines() if "LLVM ERROR" in line]
        raise _refusal(lines or failed.failure.message.splitlines(), machine) from None
    return lambda: code


def _object_code(source: str, machine: Machine, effort: Effort, imports: Sequence[str]) -> bytes:
    try:
        return objects.object_code(source, machine, effort, imports)
    except RuntimeError as error:
        raise _refusal(str(error).splitlines(), machine) from None


def _refusal(lines: Sequence[str], machine: Machine) -> Error:
    shown = "".join(f"\n  {line[:200]}" for line in lines[:_SHOWN_LINES])
    return Error(
        f"LLVM cannot compile the kernel's calls for {machine}:{shown}\nCheck their names and "
        "types, and that the target has their instructions. -mcpu and -mattr choose those."
    )
