"""ONNX Runtime's Python interface, on Tilewright's compiler."""

from tilewright.ort import capi
from tilewright.ort.binding import IOBinding
from tilewright.ort.environment import VERSION as __version__
from tilewright.ort.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from tilewright.ort.imports import install
from tilewright.ort.metadata import ModelMetadata, NodeArg
from tilewright.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilewright.ort.providers import get_all_providers, get_available_providers, get_device
from tilewright.ort.session import InferenceSession
from tilewright.ort.values import OrtDevice, OrtValue

__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "IOBinding", "InferenceSession",
    "ModelMetadata", "NodeArg", "OrtDevice", "OrtValue", "RunOptions", "SessionOptions",
    "__version__", "capi", "disable_telemetry_events", "enable_telemetry_events",
    "get_all_providers", "get_available_providers", "get_build_info", "get_device",
    "get_version_string", "install", "preload_dlls", "set_default_logger_severity",
    "set_default_logger_verbosity", "set_global_thread_pool_sizes", "set_seed",
]  # fmt: skip
