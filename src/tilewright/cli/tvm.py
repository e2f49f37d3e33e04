"""`tilewright tvm`."""

import os
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from tilewright.errors import Error
from tilewright.files import reading

# All that follows the script is its own.
SETTINGS = {"allow_interspersed_args": False}


def tvm(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...")] = None,
) -> None:
    """Run a script that was written for TVM's Relay and AutoTVM."""
    from tilewright.tvm import install  # loads the compiler, which is slow

    with reading(script):
        install()
    sys.argv = [str(script), *(arguments or ())]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        if isinstance(error, Error):
            lines = [f.lineno for f in traceback.extract_tb(frames) if f.filename == str(script)]
            raise Error(f"{script}, line {lines[-1]}: {error}" if lines else str(error)) from None
        # The script's own failure, shown as Python would.
        traceback.print_exception(type(error), error, frames)
        raise typer.Exit(1) from None
