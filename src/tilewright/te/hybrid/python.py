"""What a script's own functions mean when it runs as Python."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.runtime.memory import Array

# Every GPU runs blocks of this many.
MOST_THREADS = 256

const_range = parallel = unroll = vectorize = range


def bind(tag: str, extent: int) -> range:
    return range(extent)


def allocate(shape: Any, dtype: str = "float32", scope: str = "global") -> Array:
    return np.zeros(shape, dtypes.to_numpy(dtypes.canonical(dtype)))


output_tensor = allocate


def _infinity(sign: int) -> Callable[[str], Any]:
    return lambda dtype: dtypes.to_numpy(dtype).type(dtypes.value_range(dtype)[sign > 0])


def _cast(dtype: str) -> Callable[[Any], Any]:
    return lambda value: np.asarray(value).astype(dtypes.to_numpy(dtype))[()]


_FUNCTIONS: dict[str, Any] = {
    "allocate": allocate,
    "output_tensor": allocate,
    "bind": bind,
    **dict.fromkeys(("const_range", "parallel", "unroll", "vectorize"), range),
    **{
        name: getattr(np, name) for name in ("sqrt", "log", "exp", "tanh", "power", "floor", "ceil")
    },
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "popcount": lambda x: np.bitwise_count(np.asarray(x).view(f"u{np.asarray(x).itemsize}")),
    "ceil_div": lambda a, b: (a + b - 1) // b,
    "likely": lambda condition: condition,
    "max_num_threads": lambda allow_none=True: MOST_THREADS,
    "inf": _infinity(1),
    "ninf": _infinity(-1),
    **{dtype: _cast(dtype) for dtype in dtypes.ORDINARY if dtype != dtypes.BOOL},
}


def with_script_functions(function: FunctionType) -> FunctionType:
    """They take the place of any other function of the same name, as when it is compiled."""
    names = function.__globals__
    own = {name: each for name, each in _FUNCTIONS.items() if callable(names.get(name, each))}
    return FunctionType(
        function.__code__,
        names | own,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
