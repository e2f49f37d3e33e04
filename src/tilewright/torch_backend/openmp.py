"""Torch's OpenMP threads spin for milliseconds after their work, on the cores that a run needs."""

import ctypes

import torch

_SOFT = 1  # OpenMP's kind of pause that keeps all settings
# GNU's library ends its threads at a pause, and takes about this long to start each again.
_RESTART_SECONDS = 1e-4
# Found among the libraries that torch is linked with, where the system looks there.
_pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def clear_cores(threads: int, run_seconds: float) -> None:
    """Stops this thread's team until torch needs it, if so long a run makes up for that."""
    if _pause and threads > 1 and run_seconds > 4 * threads * _RESTART_SECONDS:
        _pause(_SOFT)
