"""The model that a command is given."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright import console
from tilewright.errors import Error
from tilewright.runtime.filling import Shapes, stand_in_weights

if TYPE_CHECKING:
    from tilewright.frontends.model import Model


@dataclass(frozen=True)
class Source:
    path: Path
    shapes: Shapes
    params: Path | None = None
    model_format: str | None = None

    def read(self) -> Model:
        # Imported here, so that running a saved model never pays for the compiler.
        from tilewright.frontends.onnx.model import read_model
        from tilewright.frontends.reading import bound_model
        from tilewright.frontends.relay.model import RelayModel, read_relay
        from tilewright.frontends.signature import bind_inputs

        readers = {"onnx": read_model, "relay": read_relay}
        if (name := (self.model_format or "").lower()) and name not in readers:
            raise Error(f"The model formats are onnx and relay. Export a {name} model to ONNX.")
        source = readers[name](self.path) if name else self.path
        model = bound_model(source, None, self.shapes, self.params)
        weights = [info for info in model.graph.inputs if info.name not in self.shapes]
        if isinstance(model, RelayModel) and self.shapes and not self.params and weights:
            console.note(
                f"As in tvmc, the {len(weights)} inputs that --input-shapes leaves out become "
                "random weights. Give real ones with --params."
            )
            return bind_inputs(model, None, stand_in_weights(weights))
        return model


def refuse_overwriting(output: Path | None, **sources: Path | None) -> None:
    for title, source in sources.items():
        if output and source and source.exists() and output.exists() and output.samefile(source):
            raise Error(f"Writing to {output} would destroy the {title}. Choose another output.")
