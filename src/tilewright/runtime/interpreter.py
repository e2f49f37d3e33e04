"""Calls generated code so that a signal or a brake can stop it. interpreter.ll holds the logic.

Python runs signal handlers only in its main thread, and only when asked to. A thread raises a flag,
the alarm, ten times a second. Long loops look at it, and when it is due they ask.

Threads and semaphores come from CPython's portable C API, which needs no interpreter lock.
"""

import ctypes
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import c_int, c_int64, c_size_t, c_ulong, c_void_p
from functools import cache
from importlib import resources
from string import Template
from typing import Any

from tilewright.locks import after_fork, new_lock
from tilewright.runtime import abi, llvm
from tilewright.runtime.linker import link

_PERIOD_MICROSECONDS = 100_000


class _Alarm(ctypes.Structure):
    _fields_ = (("is_due", c_int64), ("winding", c_void_p), ("silent", c_void_p))


def _python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


# Our threads outlive the interpreter's shutdown, so neither their code nor their memory is freed.
allocate_for_ever = _python("PyMem_RawCalloc", c_void_p, c_size_t, c_size_t)
_keep_for_ever = _python("Py_IncRef", None, ctypes.py_object)
_new_lock = _python("PyThread_allocate_lock", c_void_p)
wait = _python("PyThread_acquire_lock_timed", c_int, c_void_p, c_int64, c_int)
wake = _python("PyThread_release_lock", None, c_void_p)
_start_thread = _python("PyThread_start_new_thread", c_ulong, c_void_p, c_void_p)
_SILENT_ALARM = allocate_for_ever(1, ctypes.sizeof(_Alarm))


def new_semaphore() -> int:
    wait(semaphore := _new_lock(), 0, 0)
    return semaphore


def start_thread(function: int, argument: int) -> bool:
    return _start_thread(function, argument) != c_ulong(-1).value


def link_for_ever(source: str, symbols: Sequence[str]) -> Any:
    _keep_for_ever(library := link([llvm.native_object(source)], symbols))
    return library


def _yielding() -> Any:
    if sys.platform == "win32":
        return ctypes.CDLL("kernel32").SwitchToThread
    return ctypes.CDLL(None).sched_yield


@cache
def code() -> Any:
    text = Template(resources.files(__package__).joinpath("interpreter.ll").read_text("utf-8"))
    names = (name for name in text.get_identifiers() if name.startswith("Py"))
    functions = {name: ctypes.pythonapi[name] for name in names} | {"YIELD": _yielding()}
    addresses = {
        name: f"inttoptr (i64 {ctypes.cast(function, c_void_p).value} to ptr)"
        for name, function in functions.items()
    }
    source = text.substitute(addresses | abi.OFFSETS, PERIOD=_PERIOD_MICROSECONDS)
    return link_for_ever(source, ["enter", "tick", "attend", "nap", "grow", "device"])


@cache
def _enter() -> Any:
    parameters = (c_void_p, ctypes.POINTER(abi.Context), c_void_p, c_void_p)
    return ctypes.PYFUNCTYPE(None, *parameters)(code()["enter"])


@cache
def _ticking_alarm() -> int:
    address = allocate_for_ever(1, ctypes.sizeof(_Alarm))
    alarm = _Alarm.from_address(address)
    alarm.is_due, alarm.winding, alarm.silent = True, new_semaphore(), new_semaphore()
    start_thread(code()["tick"], address)  # if there is none to be had, runs are not interrupted
    return address


after_fork(_ticking_alarm.cache_clear)


def new_context(owner: object) -> abi.Context:
    """The owner, which must outlive it, has the methods `on_grow` and `on_command`."""
    functions = {name: code()[name] for name in ("attend", "grow", "device")}
    return abi.Context(owner=id(owner), **functions)


class Stopped(Exception):
    """A brake has ended the run."""


class Brake:
    """Lets any thread stop the runs that are made under it."""

    def __init__(self) -> None:
        self.is_on, self._lock = False, new_lock()
        self._runs: dict[int, tuple[abi.Context, _Alarm]] = {}

    def apply(self) -> None:
        with self._lock:
            self.is_on = True
            for context, alarm in self._runs.values():
                context.error, alarm.is_due = 1, True

    def release(self) -> None:
        """For later runs. Those that it has met still stop."""
        self.is_on = False

    @contextmanager
    def over_runs(self) -> Iterator[None]:
        """Over those that this thread makes meanwhile."""
        token = _brake.set(self)
        try:
            yield
        finally:
            _brake.reset(token)

    @contextmanager
    def watching(self, context: abi.Context) -> Iterator[None]:
        alarm = _Alarm(is_due=False)
        if context.alarm == _SILENT_ALARM:  # the ticking one soon shows the error too
            context.alarm = ctypes.addressof(alarm)
        try:
            with self._lock:
                self._runs[id(context)] = context, alarm
                if self.is_on:
                    raise Stopped
            yield
        finally:
            with self._lock:
                self._runs.pop(id(context), None)
        if alarm.is_due:
            raise Stopped


_brake: ContextVar[Brake | None] = ContextVar("brake", default=None)


def call(entry: int, context: abi.Context, buffers: int, sizes: int) -> None:
    """Raises whatever a signal's handler or the context's owner raises meanwhile."""
    is_main = threading.get_ident() == threading.main_thread().ident
    context.alarm = _ticking_alarm() if is_main else _SILENT_ALARM
    if (brake := _brake.get()) is None:
        _enter()(entry, context, buffers, sizes)
        return
    with brake.watching(context):
        _enter()(entry, context, buffers, sizes)
