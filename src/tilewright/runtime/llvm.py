"""llvmlite, loaded on first use, so that `tilewright doctor` starts even where it is broken."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from tilewright.errors import Error
from tilewright.locks import make_forks_wait_for, no_fork


@cache
def binding() -> Any:
    with no_fork:
        try:
            import llvmlite.binding
        except (ImportError, OSError) as error:
            cure = "`tilewright doctor` gives the cure"
            raise Error(f"LLVM does not load ({error}). {cure}.") from None
        make_forks_wait_for(llvmlite.binding.ffi.lib._lock._lock)
    return llvmlite.binding


def lock() -> Any:
    """The re-entrant lock that llvmlite holds in every call."""
    return binding().ffi.lib._lock._lock


@contextmanager
def interruptible() -> Iterator[None]:
    """Around the outermost use of LLVM. Ctrl-C can strike as llvmlite takes or frees its lock."""
    held = lock()
    try:
        yield
    finally:
        while held._is_owned():
            held.release()


@interruptible()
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
