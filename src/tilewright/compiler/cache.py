"""A disk cache of object code. It only ever saves time, so every failure counts as a miss."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import llvmlite

from tilewright.backends.c import nvrtc
from tilewright.backends.llvm import objects
from tilewright.errors import Error
from tilewright.files import cache_folder, replacing, trim_cache
from tilewright.hardware.cores import usable_cpus
from tilewright.runtime.llvm import uninterrupted
from tilewright.target import Machine

MOST_BYTES = 256 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size
# Raise this when a back end changes what it makes of the same text.
_PIPELINE_VERSION = 1


def object_code(
    source: str, machine: Machine, effort: objects.Effort = objects.Effort.TIDY
) -> Callable[[], bytes]:
    """A function that gives the code. LLVM works on it meanwhile, unless it is in the cache."""

    @uninterrupted
    def start() -> Future[bytes]:
        background = ThreadPoolExecutor(1)
        emitted = background.submit(objects.emitter(source, machine, effort))
        background.shutdown(wait=False)
        return emitted

    return _cached(f"{llvmlite.__version__} {machine} {effort.name}\n{source}", start)


def cuda_code(source: str, name: str, architecture: int) -> Callable[[], dict[str, bytes]]:
    """The same for NVRTC, which makes two forms of it. They are kept with the PTX first."""

    def joined() -> bytes:
        compiled = nvrtc.compile_cuda(source, name, architecture)
        return compiled.ptx + b"\0" + compiled.cubin

    identity = f"NVRTC {nvrtc.version()} sm_{architecture}\n{source}"
    code = _cached(identity, lambda: _compilers(os.getpid()).submit(joined))
    return lambda: dict(zip(("ptx", "cubin"), code().split(b"\0", 1), strict=True))


@cache
def _compilers(_process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(usable_cpus())


def _cached(identity: str, start: Callable[[], Future[bytes]]) -> Callable[[], bytes]:
    key = _digest(f"{_PIPELINE_VERSION} {identity}".encode())
    path = cache_folder() / f"{key.hex()}.kernel"
    # Each file holds a digest of its key and its code, and then the code.
    with suppress(OSError):
        content = path.read_bytes()
        digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest == _digest(key + code):
            with suppress(OSError):
                path.touch()
            return lambda: code
    emitted = start()

    def stored() -> bytes:
        code = emitted.result()
        with suppress(OSError, Error):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(_digest(key + code) + code)
            # Listing the folder is slow, so only about one write in 256 does it.
            if key[0] == 0:
                trim()
        return code

    return stored


def trim(most_bytes: int = MOST_BYTES) -> None:
    trim_cache("*.kernel", most_bytes)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
