"""The settings of the whole process."""

from typing import Any

from tilewright.runtime import draws

# The release of ONNX Runtime whose interface this is. Applications compare it with their needs.
VERSION = "1.32.0"

_shared_threads = 0


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Tilewright, with the interface of ONNX Runtime {VERSION}"


def set_seed(seed: int) -> None:
    draws.seed(seed)


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """For later sessions whose `use_per_session_threads` is off."""
    global _shared_threads
    _shared_threads = intra_op_num_threads


def shared_threads() -> int:
    return _shared_threads


def set_default_logger_severity(severity: int) -> None:
    """No effect: there is no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """No effect: there is no log."""


def enable_telemetry_events() -> None:
    """No effect: there is no telemetry."""


def disable_telemetry_events() -> None:
    """No effect: there is no telemetry."""


def preload_dlls(*arguments: Any, **options: Any) -> None:
    """No effect: no library of CUDA's is needed."""
