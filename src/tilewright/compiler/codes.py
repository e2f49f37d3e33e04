"""Has LLVM and NVRTC work on a kernel's text in the background, while the next is lowered."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from tilewright.backends.c import nvrtc
from tilewright.backends.llvm import objects
from tilewright.cache import Entry, Kind
from tilewright.hardware.cores import usable_cpus
from tilewright.runtime.llvm import uninterrupted
from tilewright.target import Machine


@uninterrupted
def object_code(source: str, machine: Machine, effort: objects.Effort) -> Callable[[], bytes]:
    """A function that waits for the code."""
    background = ThreadPoolExecutor(1)
    emitted = background.submit(objects.emitter(source, machine, effort))
    background.shutdown(wait=False)
    return emitted.result


def cuda_code(source: str, name: str, architecture: int) -> Callable[[], dict[str, bytes]]:
    """The same for NVRTC, which makes two forms of it. The cache has them with the PTX first."""
    entry = Entry.of(Kind.KERNEL, f"NVRTC {nvrtc.version()} sm_{architecture}\n{source}")

    def joined() -> bytes:
        compiled = nvrtc.compile_cuda(source, name, architecture)
        entry.write(code := compiled.ptx + b"\0" + compiled.cubin)
        return code

    def forms(code: bytes) -> dict[str, bytes]:
        return dict(zip(("ptx", "cubin"), code.split(b"\0", 1), strict=True))

    if kept := entry.read():
        return lambda: forms(kept)
    emitted = _compilers(os.getpid()).submit(joined)
    return lambda: forms(emitted.result())


@cache
def _compilers(_process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(usable_cpus())
