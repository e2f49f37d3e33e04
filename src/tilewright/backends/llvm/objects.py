"""LLVM IR to object code."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache, partial

import llvmlite.binding as llvm

from tilewright.backends.llvm.imports import link_in
from tilewright.runtime.llvm import uninterrupted
from tilewright.target import Machine


class Effort(Enum):
    NONE = auto()
    # For IR that arrives vectorised and unrolled. The full pipeline is far slower and no better.
    TIDY = auto()
    FULL = auto()


@cache
def _target_machine(triple: str, features: frozenset[str], level: int) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()  # for inline assembly
    target = llvm.Target.from_triple(triple)
    # A baseline CPU plus named features: the code can need nothing that the loader does not check.
    return target.create_target_machine(
        cpu="x86-64" if target.name == "x86-64" else "generic",
        features=",".join(f"+{feature}" for feature in sorted(features)),
        opt=level,
        reloc="pic",
        codemodel="small",
    )


def _optimised(
    source: str, machine: Machine, effort: Effort, imports: Sequence[str]
) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    level = 0 if effort is Effort.NONE else 2
    generator = _target_machine(machine.triple, machine.vector_unit.features, level)
    module = llvm.parse_assembly(source, context := llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(generator.target_data)
    if imports:
        link_in(module, imports, context)
    module.verify()
    if effort is Effort.TIDY:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(
            module, llvm.create_pass_builder(generator, llvm.create_pipeline_tuning_options())
        )
    elif effort is Effort.FULL:
        tuning = llvm.create_pipeline_tuning_options(speed_level=3)
        tuning.loop_vectorization = tuning.slp_vectorization = True
        builder = llvm.create_pass_builder(generator, tuning)
        builder.getModulePassManager().run(module, builder)
    return generator, module


@uninterrupted
def object_code(
    source: str, machine: Machine, effort: Effort = Effort.TIDY, imports: Sequence[str] = ()
) -> bytes:
    return emitter(source, machine, effort, imports)()


def emitter(
    source: str, machine: Machine, effort: Effort, imports: Sequence[str] = ()
) -> Callable[[], bytes]:
    """Makes the many short calls into LLVM now, and leaves the one long call to its result.

    Each call gives up the GIL, so only the long one gains from running in another thread.
    """
    generator, module = _optimised(source, machine, effort, imports)
    return partial(generator.emit_object, module)


@uninterrupted
def assembly(source: str, machine: Machine, effort: Effort, imports: Sequence[str] = ()) -> str:
    generator, module = _optimised(source, machine, effort, imports)
    return str(generator.emit_assembly(module))
