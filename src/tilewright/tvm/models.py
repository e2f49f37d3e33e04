"""From what a script calls its model to one that the compiler takes."""

from collections.abc import Iterable, Mapping
from typing import Any

from tilewright.errors import Error
from tilewright.frontends.relay.model import RelayModel, relay_model
from tilewright.frontends.relay.syntax import IRModule
from tilewright.frontends.signature import bind_inputs
from tilewright.runtime.program import TensorInfo


def as_module(mod: Any) -> IRModule:
    return mod if isinstance(mod, IRModule) else IRModule.from_expr(mod)


def refuse_structures(infos: Iterable[TensorInfo]) -> None:
    if listed := "; ".join(str(info) for info in infos if not info.is_plain):
        raise Error(
            f"TVM's interface takes and gives only tensors, but the model has {listed}. "
            "Use tilewright.compile or tilewright.load."
        )


def with_params(mod: Any, params: Mapping[str, Any] | None) -> RelayModel:
    """`params` may have more than the model needs, as when it is a part of a larger one."""
    if not isinstance(params, Mapping | None):
        raise Error(f"params must be a dict of arrays, not {type(params).__name__}.")
    model = relay_model(as_module(mod))
    names = {info.name for info in model.graph.inputs}
    return bind_inputs(model, None, {n: v for n, v in (params or {}).items() if n in names})
