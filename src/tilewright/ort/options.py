"""The options of a session and of a run. docs/onnxruntime.md says what each does here."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from tilewright.ort import errors
from tilewright.ort.errors import WrongType, WrongUse, WrongValue
from tilewright.ort.providers import check_providers
from tilewright.ort.values import OrtValue
from tilewright.runtime.interpreter import Brake


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, eq=False)
class SessionOptions:
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _named_sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _denoted_sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, repr=False)
    _has_providers: bool = field(default=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._named_sizes[name] = _size(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denoted_sizes[denotation.lower()] = _size(size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        if not isinstance(value, OrtValue):
            raise WrongType(f"The initializer {name!r} must be an OrtValue.")
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise WrongUse(f"There are {len(names)} names for {len(values)} initializers.")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_provider(self, name: str, options: dict[str, str]) -> None:
        check_providers([(name, options)], None)
        self._has_providers = True

    def has_providers(self) -> bool:
        return self._has_providers

    def register_custom_ops_library(self, path: Any) -> NoReturn:
        raise errors.NotImplemented(
            f"Tilewright cannot load the operators in {path}, which are built for ONNX Runtime. "
            "Export the model with standard operators."
        )


class RunOptions:
    __slots__ = (
        "_brake", "_entries", "log_severity_level", "log_verbosity_level", "logid",
        "only_execute_path_to_fetches",
    )  # fmt: skip

    def __init__(self) -> None:
        self.logid, self.log_severity_level, self.log_verbosity_level = "", -1, 0
        self.only_execute_path_to_fetches = False
        self._brake = Brake()
        self._entries: dict[str, str] = {}

    @property
    def terminate(self) -> bool:
        """While it is set, runs with these options fail, also those in progress."""
        return self._brake.is_on

    @terminate.setter
    def terminate(self, is_wanted: bool) -> None:
        if is_wanted:
            self._brake.apply()
        else:
            self._brake.release()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: Any) -> NoReturn:
        raise errors.NotImplemented(
            "Tilewright takes no LoRA adapters. Pass their tensors as inputs."
        )


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise WrongUse(f"The options have no entry {key!r}.")
    return entries[key]


def _size(size: int) -> int:
    if operator.index(size) < 0:
        raise WrongValue(f"A size cannot be {size}.")
    return int(size)
