"""`tvm.transform`: which of our optimisations a build runs, in the names of TVM's passes."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from tilewright.compiler.options import Options
from tilewright.errors import Error, did_you_mean
from tilewright.frontends.relay.syntax import IRModule
from tilewright.runtime.pool import thread_count
from tilewright.target import Machine
from tilewright.tvm.absences import Partial
from tilewright.tvm.target import Target, own_target

__all__ = ["PassContext", "Sequential"]

# What TVM's other passes do either always happens here, or never does.
_OPTIMISATIONS = {
    "SimplifyExpr": "simplification",
    "FuseOps": "fusion",
    "FoldConstant": "constants",
    "EliminateCommonSubexpr": "subexpressions",
    "FoldScaleAxis": "scales",
    "AlterOpLayout": "winograd",
}
# These steer only how TVM arranges its own code.
_HINTS = (
    "relay.FuseOps.max_depth", "relay.fallback_device_type", "tir.LoopPartition", "tir.UnrollLoop",
    "tir.InjectDoubleBuffer", "tir.detect_global_barrier", "tir.disable_assert",
    "tir.disable_cse_tir", "tir.disable_storage_rewrite", "tir.disable_vectorize",
    "tir.instrument_bound_checkers", "tir.noalias", "tir.usmp.enable",
)  # fmt: skip
_OTHER_TUNERS = ("relay.backend.use_auto_scheduler", "relay.backend.use_meta_schedule")


class PassContext(Partial):
    _entered: ClassVar[list[PassContext]] = []

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Iterable[str] | None = None,
        disabled_pass: Iterable[str] | None = None,
        instruments: Any = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        if opt_level not in range(5):
            raise Error(f"opt_level must be an integer from 0 to 4, not {opt_level!r}.")
        if instruments:
            raise Error(
                "Passes cannot be instrumented. `tilewright compile --dump-code` shows them."
            )
        self.opt_level, self.config = int(opt_level), dict(config or {})
        self.required_pass, self.disabled_pass = _names(required_pass), _names(disabled_pass)
        for key in self.config.keys() - set(_HINTS):
            if key not in _OTHER_TUNERS:
                raise Error(
                    f"Tilewright has no setting {key!r}.{did_you_mean(key, _HINTS)} Drop it."
                )
            if self.config[key]:
                raise Error(f"Tilewright has no {key}. Drop it, and tune with tvm.autotvm.")

    @classmethod
    def current(cls) -> PassContext:
        return cls._entered[-1] if cls._entered else cls()

    def __enter__(self) -> PassContext:
        self._entered.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop()


def _names(passes: Iterable[str] | None) -> list[str]:
    if isinstance(passes, str):
        raise Error(f"Passes are given as a list, as in [{passes!r}].")
    return list(passes or ())


def switches(context: PassContext) -> dict[str, bool]:
    wanted = dict.fromkeys(context.required_pass, True) | dict.fromkeys(
        context.disabled_pass, False
    )
    return {ours: wanted[theirs] for theirs, ours in _OPTIMISATIONS.items() if theirs in wanted}


def options_for(target: Target, context: PassContext) -> Options:
    machine, level = Machine(own_target(target)), min(context.opt_level, 3)
    return Options(machine, level, thread_count(wanted_threads()), switches=switches(context))


def options_for_schedules(target: Target) -> Options:
    return replace(options_for(target, PassContext()), leaves_vectors_to_llvm=True)


def wanted_threads() -> int | None:
    text = os.environ.get("TVM_NUM_THREADS", "").strip() or "0"
    if not text.isdecimal():
        raise Error(f"TVM_NUM_THREADS must be a number, not {text!r}.")
    return int(text) or None


@dataclass(frozen=True)
class Sequential:
    passes: Iterable[Callable[[IRModule], IRModule]] = ()
    opt_level: int = 0
    name: str = "sequential"

    def __call__(self, mod: IRModule) -> IRModule:
        for module_pass in self.passes:
            mod = module_pass(mod)
        return mod
