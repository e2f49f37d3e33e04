"""The process's one pool of native threads. pool.ll holds its logic.

Threads and semaphores come from CPython's portable C API, which needs no interpreter lock.
"""

import ctypes
import os
import threading
from ctypes import c_int, c_int64, c_size_t, c_ulong, c_void_p
from functools import cache
from importlib import resources
from numbers import Integral
from string import Template
from typing import Any

from tilewright.errors import Error
from tilewright.runtime import host, llvm
from tilewright.runtime.abi import Context
from tilewright.runtime.linker import link

MOST_THREADS = 1024
# About half a millisecond: long enough to bridge two kernels, or two calls in a loop.
_SPINS = 12_000
_RELAX = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.isb(i32 15)",
}
_SEAT_BYTES = 128


class _Seat(ctypes.Structure):
    _fields_ = (
        ("share_and_state", c_int64 * 3),
        ("semaphore", c_void_p),
        ("pool", c_void_p),
        ("number", c_int64),
    )


class _Header(ctypes.Structure):
    _fields_ = (("is_busy", c_int64), ("wait", c_void_p), ("wake", c_void_p), ("seats", c_void_p))


def _python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_allocate = _python("PyMem_RawCalloc", c_void_p, c_size_t, c_size_t)
_new_lock = _python("PyThread_allocate_lock", c_void_p)
_wait = _python("PyThread_acquire_lock_timed", c_int, c_void_p, c_int64, c_int)
_wake = _python("PyThread_release_lock", None, c_void_p)
_start_thread = _python("PyThread_start_new_thread", c_ulong, c_void_p, c_void_p)


def source(triple: str, prefix: str = "") -> str:
    """The LLVM IR of the functions `parallel` and `worker`, with a prefix to their names."""
    text = resources.files(__package__).joinpath("pool.ll").read_text(encoding="utf-8")
    relax = _RELAX[host.architecture(triple)]
    return Template(text).substitute(SPINS=_SPINS, RELAX=relax, PREFIX=prefix)


@cache
def _code() -> Any:
    library = link([llvm.native_object(source(host.triple()))], ["parallel", "worker"])
    # Workers outlive the interpreter's shutdown, so neither their code nor their memory is freed.
    _python("Py_IncRef", None, ctypes.py_object)(library)
    return library


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.size = 0
        self.address = -(-_allocate(MOST_THREADS + 2, _SEAT_BYTES) // _SEAT_BYTES) * _SEAT_BYTES
        header = _Header.from_address(self.address)
        header.wait, header.wake = ctypes.cast(_wait, c_void_p), ctypes.cast(_wake, c_void_p)
        header.seats = self.address + _SEAT_BYTES

    def grow(self, threads: int) -> None:
        with self.lock:
            while self.size < threads:
                address = self.address + (self.size + 1) * _SEAT_BYTES
                seat = _Seat.from_address(address)
                seat.semaphore, seat.pool, seat.number = _new_lock(), self.address, self.size
                _wait(seat.semaphore, 0, 0)
                if self.size and _start_thread(_code()["worker"], address) == c_ulong(-1).value:
                    raise Error(f"The system allows only {self.size} threads. Ask for fewer.")
                self.size += 1


_pool = _Pool()


def _forget_workers() -> None:
    global _pool  # a forked child has none of its parent's threads
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def thread_count(threads: int | None) -> int:
    if threads is None:
        return min(host.usable_cpus(), MOST_THREADS)
    if not isinstance(threads, Integral) or not 1 <= threads <= MOST_THREADS:
        raise Error(f"threads must be an integer from 1 to {MOST_THREADS}, not {threads!r}.")
    return int(threads)


def attach(context: Context, threads: int) -> None:
    """Let code that runs with `context` use this many threads."""
    if _pool.size < threads:
        _pool.grow(threads)
    context.parallel, context.pool, context.threads = _code()["parallel"], _pool.address, threads
