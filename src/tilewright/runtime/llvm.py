"""llvmlite, loaded on first use, so that `tilewright doctor` starts even where it is broken."""

import _thread
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from tilewright.errors import Error
from tilewright.locks import make_forks_wait_for, no_fork

P = ParamSpec("P")
T = TypeVar("T")


@cache
def binding() -> Any:
    with no_fork:
        try:
            import llvmlite.binding
        except (ImportError, OSError) as error:
            cure = "`tilewright doctor` gives the cure"
            raise Error(f"LLVM does not load ({error}). {cure}.") from None
        held = llvmlite.binding.ffi.lib._lock
        make_forks_wait_for(held._lock)
        _survive_interrupts(held.__class__)
    return llvmlite.binding


@cache
def _survive_interrupts(wrapper: Any) -> None:
    """llvmlite takes and frees its lock in Python, where Ctrl-C can leave it held for ever.

    Its finalisers run in any thread, so `uninterrupted` does not cover them.
    All that this wrapper adds is a list of listeners, so without any the lock itself serves.
    """

    def bypassing(name: str) -> property:
        own = getattr(wrapper, name)
        return property(lambda it: own.__get__(it) if it._cblist else getattr(it._lock, name))

    wrapper.__enter__, wrapper.__exit__ = bypassing("__enter__"), bypassing("__exit__")


def lock() -> Any:
    """The re-entrant lock that llvmlite holds in every call."""
    return binding().ffi.lib._lock._lock


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """For whatever calls llvmlite, which frees an object twice if Ctrl-C strikes as it does so.

    Signals reach only the main thread, so that has another make the call, and waits for it.
    """

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        if threading.get_ident() != threading.main_thread().ident:
            return function(*arguments, **keywords)
        binding()  # here, since the caller may hold `no_fork`
        results: list[T] = []
        failures: list[BaseException] = []
        (running := threading.Lock()).acquire()

        def work() -> None:
            try:
                results.append(function(*arguments, **keywords))
            except BaseException as failure:
                failures.append(failure)
            running.release()

        _thread.start_new_thread(work, ())  # threading's own start is not safe from Ctrl-C either
        try:
            running.acquire()
        finally:
            if not (results or failures):  # or Python could end while LLVM is at work
                running.acquire()
        if failures:
            raise failures.pop()
        return results.pop()

    return call


@uninterrupted
def native_object(source: str) -> bytes:
    """For this machine's baseline instructions."""
    llvm = binding()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    generator = target.create_target_machine(reloc="pic", codemodel="small")
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(generator.target_data)
    return generator.emit_object(module)
