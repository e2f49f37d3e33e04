"""Hybrid scripts: functions with loops that run as Python on arrays, and compile on tensors.

A script needs no import for the names below. They are here for editors and linters.
"""

from tilewright.te.hybrid.decorator import script
from tilewright.te.hybrid.python import (
    allocate,
    bind,
    const_range,
    output_tensor,
    parallel,
    unroll,
    vectorize,
)

__all__ = [
    "allocate",
    "bind",
    "const_range",
    "output_tensor",
    "parallel",
    "script",
    "unroll",
    "vectorize",
]
