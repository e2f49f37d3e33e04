"""What ONNX Runtime defines in native code: above all, its exceptions."""

from tilewright.ort import errors
from tilewright.ort.environment import set_default_logger_severity, set_seed
from tilewright.ort.errors import *  # noqa: F403
from tilewright.ort.metadata import ModelMetadata, NodeArg
from tilewright.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tilewright.ort.providers import get_all_providers, get_available_providers, get_device

__all__ = [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "ModelMetadata", "NodeArg",
    "RunOptions", "SessionOptions", "get_all_providers", "get_available_providers", "get_device",
    "set_default_logger_severity", "set_seed",
]  # fmt: skip
__all__ += errors.__all__
