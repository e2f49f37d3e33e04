"""A process that runs functions for its parent, and may crash or hang without harm.

`multiprocessing` would run the user's script again in each child, and no pool built on it gives
all of a time limit, the signal, the dying words, and children that end with a killed parent.
"""

import faulthandler
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from queue import SimpleQueue
from typing import IO, Any, NamedTuple, TypeVar

from tilewright.errors import Error
from tilewright.records.entries import Failure, Fault

T = TypeVar("T")

STARTING_SECONDS = 120
_MOST_KEPT_LINES = 200
_WINDOWS_EXITS = {
    3: "abort",
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000409: "abort",
}
_replies: ContextVar[IO[bytes]] = ContextVar("replies")


class Failed(Exception):
    """Raised for a job that fails in a way that a trial can record."""

    def __init__(self, kind: Fault, message: str) -> None:
        super().__init__(kind, message)
        self.failure = Failure(kind, message)


class _Report(NamedTuple):
    words: tuple[Any, ...]


class Worker:
    """Starts on first use, and again after each death. One thread at a time may call it."""

    def __init__(self, module: str, on_report: Callable[..., None] = lambda *_: None) -> None:
        """It imports the `module` on starting, which keeps that out of a job's time limit."""
        self._module, self._on_report = module, on_report
        self._process: subprocess.Popen[bytes] | None = None
        self._is_closed = False

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def call(self, limit: float, function: Callable[..., T], *arguments: Any) -> T:
        """`function` must be importable. It may take `limit` seconds."""
        if self._process is None or self._process.poll() is not None:
            self.start()
        try:
            return self._exchange(limit, function, arguments)
        except Failed as failed:
            if failed.failure.kind is Fault.DEVICE_LOST:
                self._stop()  # a driver that has failed stays so for the life of its process
            raise

    def close(self) -> None:
        """May be called from any thread, and makes a call in progress fail."""
        self._is_closed = True
        if process := self._process:
            process.kill()
            process.wait()

    def start(self) -> None:
        self._stop()
        if self._is_closed:
            raise Error("Tuning has stopped.")
        # The same path, so that the modules behind a user's template can be imported.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-X", "utf8", "-c", f"import {__name__} as w; w.serve()"]
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment
            )
        except OSError as error:
            raise Error(f"Cannot start {sys.executable}: {error.strerror}.") from None
        self._process, self._output = process, deque[bytes](maxlen=_MOST_KEPT_LINES)
        self._listener = threading.Thread(
            target=_collect, args=(process.stderr, self._output), daemon=True
        )
        self._listener.start()
        if self._is_closed:  # meanwhile, and before there was a process to end
            process.kill()
        self._exchange(STARTING_SECONDS, _warm_up, (self._module,))

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(OSError), process:
                self._listener.join(1)

    def _exchange(self, limit: float, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        process, is_late = self._process, threading.Event()
        assert process and process.stdin and process.stdout

        def expire() -> None:
            is_late.set()
            process.kill()

        alarm = threading.Timer(min(limit, threading.TIMEOUT_MAX), expire)
        alarm.daemon = True
        self._output.clear()
        try:
            _send((function, arguments), process.stdin)
            alarm.start()
            while isinstance(reply := pickle.load(process.stdout), _Report):
                self._on_report(*reply.words)
            result, error = reply
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            self._stop()
            if is_late.is_set():
                raise Failed(Fault.TIMEOUT, f"It did not end within {limit:.3g} s.") from None
            words = b"".join(self._output).decode(errors="replace").strip()
            message = f"The process {_ending(process.returncode)}.\n{words}"
            raise Failed(Fault.CRASH, message.strip()) from None
        finally:
            alarm.cancel()
        if error:
            raise error
        return result


def _ending(code: int) -> str:
    if code < 0:
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        return f"was killed by {name} ({signal.strsignal(-code)})"
    cause = _WINDOWS_EXITS.get(code) if os.name == "nt" else None
    return f"was ended by {cause}" if cause else f"exited with code {code}"


def _collect(stream: IO[bytes], lines: deque[bytes]) -> None:
    with suppress(ValueError):  # the stream may be closed meanwhile
        for line in stream:
            lines.append(line)


def _send(message: Any, stream: IO[bytes]) -> None:
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


def _warm_up(module: str) -> None:
    import_module(module)
    gc.freeze()  # or each collection would go through all of them again


def report(*words: Any) -> None:
    """Within a job, calls the parent's `on_report`."""
    _send(_Report(words), _replies.get())


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    faulthandler.enable(all_threads=False)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    _replies.set(replies)
    # What a template or a driver prints must not mix with the replies.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    jobs: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(requests, jobs), daemon=True).start()
    while True:
        _send(_outcome(*jobs.get()), replies)


def _receive(requests: IO[bytes], jobs: SimpleQueue[Any]) -> None:
    """The pipe closes when the parent dies. That ends this process, even in an endless job."""
    try:
        while True:
            jobs.put(pickle.load(requests))
    except EOFError:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _outcome(function: Callable[..., Any], arguments: Any) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except Failed as failed:
        return None, failed
    except Error as error:
        return None, Error(str(error))
    except Exception:
        return None, Failed(Fault.CRASH, traceback.format_exc().strip())
