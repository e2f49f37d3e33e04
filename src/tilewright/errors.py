"""The errors that Tilewright raises on purpose."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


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
    return Error(
        f"{need} needs the {extra} extra ({cause}). "
        f'In Tilewright\'s folder, run: pip install ".[{extra}]"'
    )
