"""`tilewright tvm`."""

from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli.scripts import Arguments, run_script


def tvm(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Arguments = None,
) -> None:
    """Run a script that was written for TVM's Relay and AutoTVM."""
    from tilewright.tvm import install  # loads the compiler, which is slow

    run_script(script, arguments, install)
