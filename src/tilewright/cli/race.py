"""`tilewright race`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from tilewright import console
from tilewright.cli import options
from tilewright.errors import Error


def race(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")],
    inputs: options.Inputs = None,
    input_shapes: Annotated[
        str | None,
        typer.Option(help="Such as 'a:[1,3,8,8] b:[1,4]'. It sizes the inputs, and pins nothing."),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="How long to race. A slow model needs longer.")
    ] = 10,
    threads: options.Threads = None,
    tolerance: options.Tolerance = None,
    target: Annotated[
        str | None, typer.Option(help="Such as 'llvm -mcpu=haswell'. The default is this CPU.")
    ] = None,
    opt_level: options.OptLevel = None,
    precision: Annotated[
        str | None, typer.Option(help="'bf16', which applies to Tilewright alone.")
    ] = None,
    records: options.Records = None,
) -> None:
    """Time a model against ONNX Runtime, and check that their outputs agree."""
    if not math.isfinite(seconds):
        raise Error(f"--seconds must be a finite number, not {seconds}.")
    flags = options.Flags(target, opt_level, precision, None, threads, records)
    shapes = options.parse_shapes(input_shapes)
    try:
        from tilewright.cli.duel import duel  # loads the compiler, which is slow

        is_agreed = duel(model, inputs, shapes, flags, tolerance, seconds)
    except KeyboardInterrupt:
        console.note("Stopped before the race was over.")
        raise typer.Exit(130) from None
    if not is_agreed:
        raise typer.Exit(1)
