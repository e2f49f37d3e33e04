"""`tilewright verify`."""

from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from tilewright import console
from tilewright.cli import options
from tilewright.cli.arrays import read_arrays
from tilewright.errors import Error
from tilewright.runtime.archive import is_archive
from tilewright.runtime.filling import FillMode, with_missing_filled


class Reference(StrEnum):
    ONNXRUNTIME = "onnxruntime"
    UNOPTIMISED = "unoptimised"


def verify(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")],
    inputs: options.Inputs = None,
    against: Annotated[
        Reference | None,
        typer.Option(case_sensitive=False, help="The default is ONNX Runtime, if installed."),
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The relative L2 error allowed. The default suits each type."),
    ] = None,
    target: options.Target = None,
    input_shapes: options.InputShapes = None,
    opt_level: options.OptLevel = None,
    precision: options.Precision = None,
    device: options.Device = None,
) -> None:
    """Compare the optimised build with a reference, and name the first node where they part."""
    from tilewright.cli.comparison import Comparison  # loads the compiler, which is slow
    from tilewright.frontends.relay.model import is_relay_file

    if is_archive(model):
        raise Error(f"{model} is not an ONNX file. Verify the model that it was compiled from.")
    if is_relay_file(model):
        raise Error("Only an ONNX file can be verified. For Relay, compare `run -O 0` with `run`.")
    shapes = options.parse_shapes(input_shapes)
    settings = options.Flags(target, opt_level, precision, device).settings()
    comparison = Comparison(model, shapes, settings, tolerance)
    given = read_arrays(inputs) if inputs else {}
    feed = with_missing_filled(given, comparison.model.graph.inputs, shapes, FillMode.RANDOM)
    has_onnxruntime = against is Reference.ONNXRUNTIME or (not against and find_spec("onnxruntime"))
    title = "the unoptimised build"
    if has_onnxruntime:
        try:
            comparison.use_onnxruntime(feed)
            title = "ONNX Runtime"
        except Error as error:
            if against:
                raise
            console.note(f"{error} Using the unoptimised build instead.")
    with console.progress() as progress:
        progress(f"Comparing with {title}", 0, None)
        differences = comparison.differences([o.name for o in comparison.model.graph.outputs], feed)
        failed = [name for name, difference in differences.items() if not difference.is_small]
        if failed:
            progress("Looking for the first node that differs", 0, None)
            culprit = comparison.first_parting(failed[0], feed)
    for name, difference in differences.items():
        console.say(f"{'ok' if difference.is_small else 'DIFFERS':8}{name}: {difference.text}")
    if failed:
        console.say(culprit)
        raise typer.Exit(1)
    console.say(f"Every output agrees with {title}.")
