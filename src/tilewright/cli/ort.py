"""`tilewright ort`."""

from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli.scripts import Arguments, run_module, run_script


def ort(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Arguments = None,
    is_module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is a module's name, as for python -m.")
    ] = False,
) -> None:
    """Run an application of ONNX Runtime's, with Tilewright in its place."""
    from tilewright.ort import install  # loads protobuf, which other commands may not need

    if is_module:
        run_module(script, arguments, install)
    else:
        run_script(Path(script), arguments, install)
