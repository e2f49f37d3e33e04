"""Links object code into this process."""

import itertools
import os
from collections.abc import Iterable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilewright.errors import Error

_numbers = itertools.count()

# llvmlite holds this re-entrant lock in every call. A fork must wait for it, since in the child
# nobody would ever release it.
LLVM_LOCK: Any = llvm.ffi.lib._lock
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LLVM_LOCK.__enter__,
        after_in_parent=LLVM_LOCK.__exit__,
        after_in_child=LLVM_LOCK.__exit__,
    )


@cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


def link(pieces: Iterable[bytes | str], symbols: Iterable[str]) -> Any:
    """Link objects, or LLVM IR. The result maps symbols to addresses, valid while it lives."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for piece in pieces:
        (builder.add_ir if isinstance(piece, str) else builder.add_object_img)(piece)
    for symbol in symbols:
        builder.export_symbol(symbol)
    try:
        with LLVM_LOCK:  # or two threads could each make an engine, of which one is then freed
            return builder.link(_engine(), f"tilewright{next(_numbers)}")
    except RuntimeError as error:
        raise Error(f"The compiled code cannot be linked on this machine: {error}") from None
