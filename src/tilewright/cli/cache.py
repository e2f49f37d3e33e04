"""`tilewright cache`."""

from typing import Annotated

import typer

from tilewright import cache as kept
from tilewright import console
from tilewright.runtime.memory import format_bytes


def cache(
    is_clearing: Annotated[bool, typer.Option("--clear", help="Empty it first.")] = False,
) -> None:
    """Show where compiled models and kernels are kept, and how much room they take."""
    rows = []
    for kind in kept.Kind:
        limit = kind.most_bytes
        if is_clearing:
            kept.trim(kind, 0)
        size = sum(status.st_size for _, status in kept.files(kind))
        rows.append((f"{kind.name.lower()}s", format_bytes(size), format_bytes(limit)))
    console.say(f"{kept.folder()}{'' if kept.is_on() else ' (turned off)'}")
    console.table(("holds", "size", "limit"), rows, numeric=(1, 2))
