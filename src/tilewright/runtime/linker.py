"""Links object code into this process."""

import itertools
import os
from collections.abc import Iterable
from functools import cache
from typing import Any

from tilewright.errors import Error
from tilewright.runtime import llvm

_numbers = itertools.count()


@cache
def _engine() -> Any:
    llvm.binding().initialize_native_target()
    llvm.binding().initialize_native_asmprinter()
    # JITLink keeps an object's code and constants together. The older linker, which is all that
    # Windows has, maps them separately, and aborts if they land more than 2 GB apart.
    return llvm.binding().create_lljit_compiler(use_jit_link=os.name != "nt")


def link(pieces: Iterable[bytes | str], symbols: Iterable[str]) -> Any:
    """Link objects, or LLVM IR. The result maps symbols to addresses, valid while it lives."""
    builder = llvm.binding().JITLibraryBuilder().add_current_process()
    for piece in pieces:
        (builder.add_ir if isinstance(piece, str) else builder.add_object_img)(piece)
    for symbol in symbols:
        builder.export_symbol(symbol)
    try:
        with llvm.lock():  # or two threads could each make an engine, of which one is then freed
            return builder.link(_engine(), f"tilewright{next(_numbers)}")
    except RuntimeError as error:
        raise Error(f"The compiled code cannot be linked on this machine: {error}") from None
