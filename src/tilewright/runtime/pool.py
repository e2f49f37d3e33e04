"""The process's one pool of native threads. pool.ll holds its logic and its layout."""

import ctypes
from ctypes import c_int64, c_void_p
from functools import cache
from importlib import resources
from numbers import Integral
from string import Template
from typing import Any

from tilewright.errors import Error
from tilewright.hardware.cores import usable_cores
from tilewright.locks import after_fork, new_lock
from tilewright.runtime import abi, host, interpreter

MOST_THREADS = 1024
# A thread claims this part of what is left of a share. So claims are few, the last pieces are
# small, and the first leaves enough for others to even out a slow core or uneven tasks.
PIECES = 8
# But no less than this part of the whole share, which keeps the claims of any share to about 30.
FINEST = 128
# Of the trees for waking and counting. A node's branches take turns, and so do the levels: for 64
# threads that is 12 turns, as with 2 branches, which give a small team more levels. 8 take 16.
BRANCHES = 4
# About half a millisecond: long enough to bridge two kernels, or two calls in a loop.
_SPINS = 12_000
_RELAX = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.isb(i32 15)",
}
# The result and the parameters of each function that Python calls.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "bytes": (c_int64, c_int64),
    "create": (c_void_p, c_void_p, c_void_p, c_void_p, c_void_p, c_int64),
    "add_seat": (c_void_p, c_void_p, c_int64, c_void_p),
    "most_callers": (c_int64, c_void_p),
}


def source(triple: str, prefix: str = "") -> str:
    """The pool's LLVM IR, with a prefix to the names of its public functions."""
    text = resources.files(__package__).joinpath("pool.ll").read_text(encoding="utf-8")
    numbers = {"PIECES": PIECES, "FINEST": FINEST, "BRANCHES": BRANCHES, "SPINS": _SPINS}
    relax = _RELAX[host.architecture(triple)]
    return Template(text).substitute(abi.OFFSETS | numbers, RELAX=relax, PREFIX=prefix)


@cache
def _code() -> Any:
    return interpreter.link_for_ever(source(host.triple()), ["parallel", "worker", *_SIGNATURES])


@cache
def _function(name: str) -> Any:
    return ctypes.PYFUNCTYPE(*_SIGNATURES[name])(_code()[name])


class _Pool:
    def __init__(self) -> None:
        self._cores, self._workers, self._lock = thread_count(None), 0, new_lock()
        memory = interpreter.allocate_for_ever(1, _function("bytes")(MOST_THREADS))
        services = interpreter.wait, interpreter.wake, interpreter.code()["nap"]
        self.address = _function("create")(memory, *services, self._cores)

    def provide(self, threads: int) -> None:
        """Has workers for one caller, and for as many as there have been at once if cores allow."""
        helpers, callers = threads - 1, _function("most_callers")(self.address)
        if self._workers < helpers and not self._grow(helpers):
            raise Error(f"The system allows only {self._workers + 1} threads. Ask for fewer.")
        if self._workers < (wanted := min(callers * helpers, self._cores - 1)):
            if not self._grow(wanted):
                self._cores = self._workers + 1  # so that later runs do not try again

    def _grow(self, workers: int) -> bool:
        worker, add_seat = _code()["worker"], _function("add_seat")
        with self._lock:
            while self._workers < workers:
                seat = add_seat(self.address, self._workers + 1, interpreter.new_semaphore())
                # Counted first: after an interrupt, an empty seat does no harm, but two in one do.
                self._workers += 1
                if not interpreter.start_thread(worker, seat):
                    self._workers -= 1
                    return False
        return True


# Of one. Threads that race to make it keep the first, and a forked child, which has none of its
# parent's threads, starts afresh.
_pools: list[_Pool] = []
after_fork(_pools.clear)


def thread_count(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), MOST_THREADS)
    if not isinstance(threads, Integral) or not 1 <= threads <= MOST_THREADS:
        raise Error(f"threads must be an integer from 1 to {MOST_THREADS}, not {threads!r}.")
    return int(threads)


def attach(context: abi.Context, threads: int) -> None:
    """Let code that runs with `context` use this many threads."""
    if not _pools:
        _pools.append(_Pool())
    pool = _pools[0]
    pool.provide(threads)
    context.parallel, context.pool, context.threads = _code()["parallel"], pool.address, threads
