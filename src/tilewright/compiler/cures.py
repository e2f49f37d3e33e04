"""Finds all that a user must pin or bind, so that one program serves every run of a model."""

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.ledger import NeedsSpecialising
from tilewright.frontends.model import Model, import_graph
from tilewright.frontends.signature import bind_inputs
from tilewright.runtime.program import TensorInfo

_STAND_IN_SIZES = (1, 2, 4, 64, 256)


def cures(model: Model, obstacle: NeedsSpecialising) -> list[str]:
    """Importing stops at an obstacle, so each is cured with stand-ins, to reach the next."""
    lines: list[str] = []
    following: tuple[Model, NeedsSpecialising] | None = model, obstacle
    while following:
        model, obstacle = following
        culprits = _culprits(model, obstacle)
        lines.append(f"{obstacle} {_advice(obstacle, culprits)}")
        following = _next_obstacle(model, obstacle, culprits) if culprits else None
    return lines


def _culprits(model: Model, obstacle: NeedsSpecialising) -> list[TensorInfo]:
    inputs = [info for info in model.graph.inputs if info.is_plain]
    if obstacle.inputs:
        return [info for info in inputs if info.name in obstacle.inputs]
    return [i for i in inputs if obstacle.sizes.intersection(i.shape + i.with_own_sizes().shape)]


def _advice(obstacle: NeedsSpecialising, culprits: list[TensorInfo]) -> str:
    names = [info.name for info in culprits]
    if not culprits:
        return "Export the model with a constant there."
    if obstacle.inputs:
        return f"Bind {names} with params=."
    sizes = ", ".join(map(repr, sorted(obstacle.sizes)))
    return f"Pin {sizes} in {names} with shapes=, or --input-shapes."


def _next_obstacle(
    model: Model, obstacle: NeedsSpecialising, culprits: list[TensorInfo]
) -> tuple[Model, NeedsSpecialising] | None:
    for cured in _with_stand_ins(model, obstacle, culprits):
        with suppress(Error):  # these stand-ins do not suit the model
            try:
                import_graph(cured)
                return None
            except NeedsSpecialising as further:
                return cured, further
    return None


def _with_stand_ins(
    model: Model, obstacle: NeedsSpecialising, culprits: list[TensorInfo]
) -> Iterator[Model]:
    for guess in _STAND_IN_SIZES:
        shapes = {i.name: [s if isinstance(s, int) else guess for s in i.shape] for i in culprits}
        if not obstacle.inputs:
            yield bind_inputs(model, shapes, None)
            continue
        # Counting up suits axes, which must differ. Most other numbers must be positive.
        for start in range(3):
            counts = {name: np.arange(math.prod(shape)) + start for name, shape in shapes.items()}
            params = {
                i.name: counts[i.name].reshape(shapes[i.name]).astype(dtypes.to_numpy(i.dtype))
                for i in culprits
            }
            yield bind_inputs(model, None, params)
        if all(info.is_known for info in culprits) or guess >= 4:
            return
