"""`tilewright tune`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from tilewright import console
from tilewright.cli import options
from tilewright.cli.arrays import read_arrays
from tilewright.errors import Error
from tilewright.runtime.archive import is_archive


def tune(
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The records, which a second run resumes.")
    ],
    model: Annotated[Path | None, typer.Argument(metavar="MODEL", help="An ONNX file.")] = None,
    budget: Annotated[float, typer.Option(help="Seconds for the whole run.")] = 300,
    tuner: Annotated[str, typer.Option(help="xgb, ga, random or gridsearch.")] = "xgb",
    timeout: Annotated[float, typer.Option(help="Seconds to build or run a candidate.")] = 10,
    report: Annotated[Path | None, typer.Option(help="An HTML page to write, with plots.")] = None,
    replay: Annotated[
        str | None, typer.Option(metavar="NAME", help="Repeat one recorded trial instead.")
    ] = None,
    inputs: options.Inputs = None,
    target: options.Target = None,
    input_shapes: options.InputShapes = None,
    opt_level: options.OptLevel = None,
    precision: options.Precision = None,
    device: options.Device = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    key: options.Key = None,
    credentials: options.Credentials = None,
) -> None:
    """Search for faster kernels, and record those that make the model faster."""
    start = time.monotonic()
    from tilewright.tuner import driver  # loads the compiler, which is slow
    from tilewright.tuner.places import Place

    if replay is None and (model is None or is_archive(model)):
        raise Error("Give the ONNX file to tune, as in `tilewright tune model.onnx -o records`.")
    job = driver.Job(
        model,
        output,
        budget,
        tuner,
        timeout,
        report,
        read_arrays(inputs) if inputs else {},
        shapes=options.parse_shapes(input_shapes),
        target="llvm" if target is None else target,
        opt_level=3 if opt_level is None else opt_level,
        precision=precision and precision.lower(),
        threads=threads,
        device=device,
        place=Place(scheduler, key, credentials),
    )
    if replay is not None:
        driver.replay(job, replay, console.say)
        return
    try:
        driver.tune(job, start, console.say)
    except KeyboardInterrupt:
        console.note(f"Stopped. Finished trials are in {output}, and the same command resumes.")
        raise typer.Exit(130) from None
    console.say(f"To use the result, compile with --tuning-records {output}")
