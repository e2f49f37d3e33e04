"""The errors that Tilewright raises on purpose."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path


class Error(Exception):
    """A request that Tilewright refuses. The message names the cause and the way out."""


class ScheduleError(Error):
    """A schedule that is illegal, or that would change a kernel's result."""


@contextmanager
def refusing_excess(subject: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise Error(f"{subject} needs more memory than is available. Use smaller sizes.") from None
    except RecursionError:
        raise Error(f"{subject} is nested too deeply. Compile it in several parts.") from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message about a misspelt word, or nothing."""
    matches = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def missing_extra(need: str, extra: str, cause: str) -> Error:
    return Error(f"{need} needs the {extra} extra ({cause}). Run: {extra_command(extra)}")


def extra_command(extra: str) -> str:
    """It names the extra's packages, since whatever PyPI may call tilewright is not this."""
    from importlib import metadata  # slow to load, and rarely needed

    try:
        listed = metadata.requires("tilewright") or []
    except metadata.PackageNotFoundError:  # so this is a clone that was never installed
        return pip_command(f"{Path(__file__).parents[2].as_posix()}[{extra}]")
    # Any other marker stays, for pip to decide.
    marker = re.compile(rf"\s*(;| and)\s*extra == '{extra}'$")
    requirements = (requirement.replace('"', "'") for requirement in listed)
    return pip_command(*(marker.sub("", text) for text in requirements if marker.search(text)))


def pip_command(*requirements: str) -> str:
    """For this interpreter, in words that sh, PowerShell and cmd read alike."""
    # PowerShell takes a command that starts with a quote for a string, so only parts are quoted.
    quoted = '"{}"'.format if os.name == "nt" else shlex.quote
    parts = Path(sys.executable).as_posix().split("/")
    python = "/".join(part if re.fullmatch(r"[\w.:-]*", part) else quoted(part) for part in parts)
    words = (text if re.fullmatch(r"[\w-]+", text) else f'"{text}"' for text in requirements)
    return f"{python} -m pip install {' '.join(words)}"
