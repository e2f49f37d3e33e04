"""Runs a user's script in this process, as Python would."""

import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Annotated

import typer

from tilewright.errors import Error
from tilewright.files import reading

# All that follows the script is its own.
SETTINGS = {"allow_interspersed_args": False}

Arguments = Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...")]


def run_script(script: Path, arguments: Sequence[str] | None, prepare: Callable[[], None]) -> None:
    with reading(script):
        pass  # only to refuse a file that cannot be read
    prepare()
    sys.argv = [str(script), *(arguments or ())]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    _run(lambda: runpy.run_path(str(script), run_name="__main__"))


def run_module(name: str, arguments: Sequence[str] | None, prepare: Callable[[], None]) -> None:
    prepare()
    sys.argv = [name, *(arguments or ())]
    sys.path.insert(0, os.getcwd())
    _run(lambda: runpy.run_module(name, run_name="__main__", alter_sys=True))


def _run(start: Callable[[], object]) -> None:
    try:
        start()
    except Exception as error:
        frames = _from_the_script(error.__traceback__)
        if not frames and isinstance(error, ImportError):  # there is no such module
            raise Error(str(error)) from None
        if frames and isinstance(error, Error):
            script = frames.tb_frame.f_code.co_filename
            lines = [f.lineno for f in traceback.extract_tb(frames) if f.filename == script]
            raise Error(f"{script}, line {lines[-1]}: {error}") from None
        # The script's own failure, shown as Python would.
        traceback.print_exception(type(error), error, frames)
        raise typer.Exit(1) from None


def _from_the_script(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        frames = frames.tb_next
    return frames
