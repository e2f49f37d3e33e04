"""llvmlite, loaded on first use, so that `tilewright doctor` starts even where it is broken."""

import os
from functools import cache
from typing import Any

from tilewright.errors import Error


@cache
def binding() -> Any:
    try:
        import llvmlite.binding
    except (ImportError, OSError) as error:
        raise Error(f"LLVM does not load ({error}). `tilewright doctor` gives the cure.") from None
    held = llvmlite.binding.ffi.lib._lock
    if hasattr(os, "register_at_fork"):
        # A fork must wait for the lock, since in the child nobody would ever release it.
        os.register_at_fork(
            before=held.__enter__, after_in_parent=held.__exit__, after_in_child=held.__exit__
        )
    return llvmlite.binding


def lock() -> Any:
    """The re-entrant lock that llvmlite holds in every call."""
    return binding().ffi.lib._lock


def native_object(source: str) -> bytes:
    """For this machine's baseline instructions."""
    llvm = binding()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    generator = target.create_target_machine(reloc="pic", codemodel="small")
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(generator.target_data)
    return generator.emit_object(module)
