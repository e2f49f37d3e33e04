"""TVM's registry of functions, which `tir.call_packed` reaches."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright import te
from tilewright.errors import Error
from tilewright.runtime.callbacks import FUNCTIONS, function_named
from tilewright.tvm.nd import NDArray, cpu


def register_func(
    func_name: Any, f: Callable[..., Any] | None = None, override: bool = False
) -> Any:
    """The function gets buffers as `NDArray`s, which last only as long as the call."""
    if callable(func_name):
        func_name, f = func_name.__name__, func_name
    if f is None:
        return lambda function: register_func(func_name, function, override)
    if func_name in FUNCTIONS and not override:
        raise Error(f"A function is registered as {func_name!r} already. Pass override=True.")

    def call(*arguments: Any) -> Any:
        return f(*(NDArray(x, cpu()) if isinstance(x, np.ndarray) else x for x in arguments))

    te.register_func(func_name, call)
    return f


def get_global_func(name: str, allow_missing: bool = False) -> Callable[..., Any] | None:
    return FUNCTIONS.get(name) if allow_missing else function_named(name)
