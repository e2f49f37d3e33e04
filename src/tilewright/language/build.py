"""From a decoder's files to a program whose streams give the scores of the next token."""

import importlib.util
from dataclasses import replace

from tilewright.compiler.driver import compile_model
from tilewright.compiler.options import Options, Progress
from tilewright.errors import Error, missing_extra
from tilewright.frontends.model import Model
from tilewright.frontends.onnx.model import OnnxModel, read_model
from tilewright.frontends.reading import bound_model
from tilewright.frontends.state.plan import with_state
from tilewright.language.quantise import quantised
from tilewright.language.source import WANTED, Source
from tilewright.runtime.pool import thread_count
from tilewright.runtime.program import Program
from tilewright.stamps import stamps
from tilewright.target import Machine


def build_decoder(
    source: Source, weights: str | None, machine: Machine, progress: Progress
) -> tuple[Program, dict[str, list[int] | None]]:
    """Also gives the stamps of the files that it was made from."""
    made_from = stamps(source.files)
    progress("Loading the weights", 0, None)
    model = read_model(source.files[0]) if source.is_onnx else _exported(source, progress)
    made_from = stamps(model.sources) | made_from
    _check_signature(model, title := str(source.files[0]))
    if weights:
        progress("Quantising the weights", 0, None)
        model = quantised(model, weights)
    progress("Finding the cache", 0, None)
    decoder = with_state(bound_model(model, None, {"input_ids": (1, -1)}, None), "auto")
    decoder = replace(decoder, is_last_position_only=True)
    _check_inputs(decoder, title)
    options = Options(machine, threads=thread_count(None), progress=progress)
    # The first program serves every text, so its fallback is never compiled.
    program = compile_model(decoder, options).program
    _check_scores(program, title)
    return program, made_from


def _exported(source: Source, progress: Progress) -> OnnxModel:
    for package in ("torch", "transformers", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            raise missing_extra("A model of transformers", "torch", f"{package} is not installed")
    from tilewright.language.checkpoint import read_checkpoint

    return read_checkpoint(source.folder, progress)


def _check_signature(model: OnnxModel, title: str) -> None:
    inputs, outputs = model.graph.inputs, model.graph.outputs
    for side, infos, name in (("input", inputs, "input_ids"), ("output", outputs, "logits")):
        if all(info.name != name for info in infos):
            raise Error(f"{title} has no {side} {name!r}, so it is no decoder. {WANTED}")
    if not any("past" in info.name for info in inputs):
        raise Error(
            f"{title} takes no key/value cache. If it is a decoder, export it with optimum's "
            "--task text-generation-with-past."
        )


def _check_inputs(model: Model, title: str) -> None:
    """A run is given nothing but tokens."""
    state = model.state
    assert state
    supplied = {"input_ids", *state.masks, *state.positions, *state.hidden}
    if others := [info.name for info in model.graph.inputs if info.name not in supplied]:
        raise Error(f"{title} also needs {others[0]!r}, so it is no plain decoder. {WANTED}")


def _check_scores(program: Program, title: str) -> None:
    (scores,) = (info for info in program.outputs if info.name == "logits")
    if len(scores.shape) != 3 or not isinstance(scores.shape[-1], int):
        raise Error(f"{title} gives {scores}, and not [batch, position, vocabulary]. {WANTED}")
