"""The model that a command is given."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright import console
from tilewright.errors import Error
from tilewright.files import Sources, check_outputs, is_standard_output, titled
from tilewright.frontends.files import is_relay_file
from tilewright.runtime.filling import Shapes, stand_in_weights

if TYPE_CHECKING:
    from tilewright.compiler.store import Wanted
    from tilewright.frontends.model import Model


@dataclass(frozen=True)
class Source:
    path: Path
    shapes: Shapes
    params: Path | None = None
    model_format: str | None = None
    outputs: Sequence[Path | None] = ()  # of the command
    state: Mapping[str, str] | str | None = None

    def wanted(self) -> Wanted:
        """A plain ONNX file is left unread, since the cache may have its program."""
        from tilewright.compiler.store import Wanted

        if self.params or self.model_format or is_relay_file(self.path):
            return Wanted(self.read())
        return Wanted(self.path, shapes=self.shapes or None, state=self.state)

    def read(self) -> Model:
        # Imported here, so that running a saved model never pays for the compiler.
        from tilewright.frontends.state.plan import with_state

        return self._bound() if self.state is None else with_state(self._bound(), self.state)

    def _bound(self) -> Model:
        from tilewright.frontends.onnx.model import read_model
        from tilewright.frontends.reading import bound_model
        from tilewright.frontends.relay.model import RelayModel, read_relay
        from tilewright.frontends.signature import bind_inputs

        readers = {"onnx": read_model, "relay": read_relay}
        if (name := (self.model_format or "").lower()) and name not in readers:
            raise Error(f"The model formats are onnx and relay. Export a {name} model to ONNX.")
        source = readers[name](self.path) if name else self.path
        model = bound_model(source, None, self.shapes, self.params)
        model = replace(model, sources={**model.sources, **titled("model", self.path)})
        check_outputs(self.outputs, model.sources)
        weights = [info for info in model.graph.inputs if info.name not in self.shapes]
        if isinstance(model, RelayModel) and self.shapes and not self.params and weights:
            console.note(
                f"As in tvmc, the {len(weights)} inputs that --input-shapes leaves out become "
                "random weights. Give real ones with --params."
            )
            return bind_inputs(model, None, stand_in_weights(weights))
        return model

    def protect(self, others: Sources) -> None:
        """Checks the outputs against all that the command names. `read` finds any further files.

        If one of them is the standard output, what the command prints must stay out of it.
        """
        own = titled("model", self.path) | titled("parameters", self.params)
        check_outputs(self.outputs, {**others, **own})
        if any(output and is_standard_output(output) for output in self.outputs):
            sys.stdout = sys.stderr
