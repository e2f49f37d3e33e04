"""Initial values, drawn in the order and from the generator that TVM uses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.frontends.relay.model import infer_types
from tilewright.frontends.relay.syntax import IRModule, TensorType
from tilewright.runtime.memory import Array, aligned
from tilewright.tvm import nd

__all__ = ["Constant", "Xavier", "create_workload"]

Workload = tuple[IRModule, dict[str, nd.NDArray]]


class UnknownSetting(Error, ValueError):
    """Scripts catch this as the ValueError that TVM raises."""


class _ByName:
    def __call__(self, name: str, array: Array) -> None:
        if name.endswith(("gamma", "var", "bias", "beta", "mean")):
            array[...] = name.endswith(("gamma", "var"))
        elif name.endswith("weight"):
            array[...] = self.weight(name, array.shape)
        else:
            raise UnknownSetting(
                f"The name {name!r} does not say how to initialise it. End it with weight, bias, "
                "gamma, beta, mean or var, or call it 'data'."
            )

    def weight(self, name: str, shape: tuple[int, ...]) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Xavier(_ByName):
    rnd_type: str = "uniform"
    factor_type: str = "avg"
    magnitude: float = 3

    def weight(self, name: str, shape: tuple[int, ...]) -> Array:
        if (
            len(shape) < 2
            or self.rnd_type != "uniform"
            or self.factor_type not in ("avg", "in", "out")
        ):
            raise UnknownSetting(f"{self} cannot fill {name!r}, of shape {shape}.")
        channels = {"out": shape[0], "in": shape[1], "avg": (shape[0] + shape[1]) / 2}
        fan = math.prod(shape[2:]) * (1 if "depthwise" in name else channels[self.factor_type])
        bound = math.sqrt(self.magnitude / fan)
        return np.random.uniform(-bound, bound, shape)


class Constant(_ByName):
    """Weights that sum to 1."""

    def weight(self, name: str, shape: tuple[int, ...]) -> Array:
        return np.full(shape, 1 / math.prod(shape))


def create_workload(
    net: Any, initializer: Callable[[str, Array], None] | None = None, seed: int = 0
) -> Workload:
    module, params = IRModule.from_expr(net), {}
    infer_types(module)
    np.random.seed(seed)
    for var in module["main"].params:
        if var.name_hint != "data" and isinstance(type_ := var.known_type, TensorType):
            array = aligned(type_.concrete_shape, type_.dtype)
            (initializer or Xavier())(var.name_hint, array)
            params[var.name_hint] = nd.NDArray(array, nd.cpu())
    return module, params
