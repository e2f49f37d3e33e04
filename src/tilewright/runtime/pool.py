"""The process's one pool of native threads. pool.ll holds its logic."""

import ctypes
from ctypes import c_int64, c_void_p
from functools import cache
from importlib import resources
from numbers import Integral
from string import Template
from typing import Any

from tilewright.errors import Error
from tilewright.locks import after_fork, new_lock
from tilewright.runtime import host, interpreter
from tilewright.runtime.abi import Context

MOST_THREADS = 1024
PIECES = 8
BRANCHES = 8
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
    _fields_ = (
        ("is_busy", c_int64),
        ("wait", c_void_p),
        ("wake", c_void_p),
        ("seats", c_void_p),
        ("loop", c_int64 * 5),
        ("nap", c_void_p),
    )


def source(triple: str, prefix: str = "") -> str:
    """The LLVM IR of the functions `parallel` and `worker`, with a prefix to their names."""
    text = resources.files(__package__).joinpath("pool.ll").read_text(encoding="utf-8")
    relax = _RELAX[host.architecture(triple)]
    return Template(text).substitute(SPINS=_SPINS, RELAX=relax, PREFIX=prefix)


@cache
def _code() -> Any:
    return interpreter.link_for_ever(source(host.triple()), ["parallel", "worker"])


class _Pool:
    def __init__(self) -> None:
        self.size = 0
        memory = interpreter.allocate_for_ever(MOST_THREADS + 2, _SEAT_BYTES)
        self.address = memory + -memory % _SEAT_BYTES
        self._lock = new_lock()

    def grow(self, threads: int) -> None:
        worker, nap = _code()["worker"], interpreter.code()["nap"]
        with self._lock:
            header = _Header.from_address(self.address)
            header.wait = ctypes.cast(interpreter.wait, c_void_p)
            header.wake = ctypes.cast(interpreter.wake, c_void_p)
            header.seats, header.nap = self.address + _SEAT_BYTES, nap
            while (number := self.size) < threads:
                address = header.seats + number * _SEAT_BYTES
                seat = _Seat.from_address(address)
                seat.semaphore = interpreter.new_semaphore()
                seat.pool, seat.number = self.address, number
                # Counted first: after an interrupt, an empty seat does no harm, but two in one do.
                self.size += 1
                if number and not interpreter.start_thread(worker, address):
                    self.size -= 1
                    raise Error(f"The system allows only {number} threads. Ask for fewer.")


_pool = _Pool()


def _forget_workers() -> None:
    global _pool  # a forked child has none of its parent's threads
    _pool = _Pool()


after_fork(_forget_workers)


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
