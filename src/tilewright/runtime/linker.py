"""Links object code into this process."""

import ctypes
import itertools
import sys
import weakref
from collections.abc import Sequence
from ctypes import c_size_t, c_ulong, c_void_p
from functools import cache
from typing import Any

from tilewright.errors import Error
from tilewright.runtime import coff, llvm

_numbers = itertools.count()
_COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _READ_EXECUTE = 0x3000, 0x8000, 0x04, 0x20


def link(objects: Sequence[bytes], symbols: Sequence[str]) -> Any:
    """The result maps symbols to addresses, which are valid while it lives."""
    try:
        return _WindowsLibrary(objects) if sys.platform == "win32" else _by_llvm(objects, symbols)
    except (AttributeError, RuntimeError) as error:  # a symbol is missing
        raise Error(f"The compiled code cannot be linked on this machine: {error}") from None


@cache
def _engine() -> Any:
    llvm.binding().initialize_native_target()
    llvm.binding().initialize_native_asmprinter()
    # Unlike LLVM's older linker, JITLink keeps an object's code and constants together.
    return llvm.binding().create_lljit_compiler(use_jit_link=True)


@llvm.uninterrupted
def _by_llvm(objects: Sequence[bytes], symbols: Sequence[str]) -> Any:
    builder = llvm.binding().JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(code)
    for symbol in symbols:
        builder.export_symbol(symbol)
    with llvm.lock():  # or two threads could each make an engine, of which one is then freed
        return builder.link(_engine(), f"tilewright{next(_numbers)}")


class _WindowsLibrary:
    def __init__(self, objects: Sequence[bytes]) -> None:
        layout, system = coff.Layout(objects), _library("kernel32")
        system.VirtualAlloc.restype, size = c_void_p, c_size_t(layout.size)
        if not (base := system.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _READ_WRITE)):
            raise MemoryError
        self._base, self._offsets, block = base, layout.offsets, c_void_p(base)
        release = weakref.finalize(self, system.VirtualFree, block, c_size_t(0), _RELEASE)
        release.atexit = False  # other threads may still be running the code
        ctypes.memmove(block, layout.image(base, _address_in_windows), layout.size)
        if not system.VirtualProtect(block, size, _READ_EXECUTE, ctypes.byref(c_ulong())):
            raise RuntimeError("a security policy forbids this process to run generated code.")

    def __getitem__(self, symbol: str) -> int:
        return self._base + self._offsets[symbol]


_library = cache(ctypes.CDLL)


def _address_in_windows(symbol: str) -> int:
    return ctypes.cast(_library(coff.library_of(symbol))[symbol], c_void_p).value or 0
