"""Locks that are safe across a fork, whose child lacks the threads that held its parent's."""

# A fork takes the locks of `concurrent.futures` and `logging` too. The work that it waits for may
# need those, so their hooks must be older than ours, and run after it. Python would import the
# codecs on their first use, when a fork could interrupt that.
import concurrent.futures.thread  # noqa: F401
import encodings.cp437
import encodings.utf_8_sig  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_locks: WeakSet[Any] = WeakSet()
_awaited: list[Any] = []


def after_fork(in_child: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


def new_lock() -> Any:
    """A re-entrant lock that a forked child finds free. What it guards must stay usable if the
    work under it stops at any point."""
    _locks.add(lock := threading.RLock())
    return lock


def make_forks_wait_for(lock: Any) -> None:
    """For work that a child could not pick up halfway. It must not take `no_fork`."""
    if lock not in _awaited:
        _awaited.append(lock)
        _locks.add(lock)


def _wait_for_all() -> None:
    for lock in _awaited:
        lock.acquire()


def _release_all() -> None:
    for lock in reversed(_awaited):
        lock.release()


def _free_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_all, after_in_parent=_release_all)
after_fork(_free_all)

# For an import on first use, whose module would stay half made and locked, and for the calls into
# the BLAS and the drivers that must take turns.
no_fork = threading.RLock()
make_forks_wait_for(no_fork)


class cached_property(Generic[T]):
    """That of Python 3.11 holds one lock for all instances of a class."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: Any, _: str) -> None:
        # Pickling must not walk the instance's own dictionary, to which another thread may add.
        owner.__getstate__ = lambda instance: vars(instance).copy()

    def __get__(self, instance: Any, _: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
