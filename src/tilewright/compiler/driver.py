"""Compiles a user's model, with any tuning records, for one machine or for several."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.compiler import autotvm
from tilewright.compiler.choices import recorded_choices
from tilewright.compiler.deferred import Deferred, compile_first
from tilewright.compiler.options import Options
from tilewright.files import PathLike
from tilewright.frontends.model import Model
from tilewright.frontends.reading import bound_model
from tilewright.records.autotvm import Record, is_autotvm_log, read_log
from tilewright.records.entries import Hardware
from tilewright.records.file import read_records
from tilewright.runtime import host
from tilewright.runtime.compiled import CompiledModel
from tilewright.runtime.program import Program
from tilewright.target import Machine, portable_machines


def compile_model(
    source: Any,
    options: Options,
    *,
    records: PathLike | None = None,
    is_portable: bool = False,
) -> CompiledModel:
    options.progress("Reading the model", 0, None)
    model = bound_model(source, None, None, None)
    return (_compile_portable if is_portable else compile_read)(model, options, records)


def _compile_portable(model: Model, options: Options, records: PathLike | None) -> CompiledModel:
    """The result runs the code that suits this CPU, and carries the rest along."""
    variants = compile_variants(model, options, portable_machines(options.machine), records)
    fitting = (pair for pair in variants if host.features() >= set(pair[1].platform.features))
    own, program = next(fitting, variants[-1])
    replace(options, machine=own.machine).warn_of_missing_precision()
    siblings = tuple(other for _, other in variants if other is not program)
    return Deferred(model, own, replace(program, siblings=siblings))


def compile_variants(
    model: Model,
    options: Options,
    machines: Sequence[Machine],
    records: PathLike | None,
    prefix: str = "",
) -> list[tuple[Options, Program]]:
    """Best first. Where code uses an extension that may be missing, code without it follows.

    With a `prefix`, the symbols of each differ from all others'.
    """
    variants: list[tuple[Options, Program]] = []
    pending = list(machines)
    while pending:
        machine = pending.pop(0)
        is_fallback = options.precision == "bf16" and bool(variants) and not machine.has_bfloat16
        own = replace(
            options,
            machine=machine,
            precision=None if is_fallback else options.precision,
            symbol_prefix=prefix and f"{prefix}{len(variants)}_",
        )
        program = compile_read(model, own, records).whole_program()
        features = {
            feature for version in program.versions for feature in version.platform.features
        }
        program = replace(
            program, platform=replace(program.platform, features=tuple(sorted(features)))
        )
        variants.append((own, program))
        # Every CPU with the extension for bfloat16, whose name comes first, has the other too.
        used = sorted(machine.extensions.intersection(program.platform.features))
        if used and machine.is_portable:
            pending.insert(0, machine.with_extensions(frozenset(used[1:])))
    return variants


def compile_read(model: Model, options: Options, records: PathLike | None = None) -> CompiledModel:
    options.warn_of_missing_precision()
    if records is None:
        return compile_first(model, options)
    if is_autotvm_log(records):
        return compile_logged(model, options, read_log(records))
    found, hardware = read_records(records), Hardware.of(options.machine, options.threads)
    choices = recorded_choices(found, hardware)
    compiled = compile_first(model, replace(options, choices=choices))
    is_put_off = isinstance(compiled, Deferred) and not choices.kernels
    found.announce(hardware, "will apply to each new shape" if is_put_off else choices.summary())
    return compiled


def compile_logged(model: Model, options: Options, log: Sequence[Record]) -> CompiledModel:
    choices = autotvm.logged_choices(log, options)
    compiled = compile_first(model, replace(options, choices=choices))
    autotvm.announce(log, choices, options)
    return compiled
