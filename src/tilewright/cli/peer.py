"""ONNX Runtime, as the commands that compare with it use it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tilewright.errors import Error, pip_command

# The types, in ONNX's spelling, that ONNX Runtime does not exchange with NumPy.
FOREIGN = re.compile(r"\((bfloat16|float[468]e\w+|u?int[24])\)")
_MOST_LETTERS = 600  # of its errors, in which a whole C++ signature may come before the cause


def imported() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise Error(f"ONNX Runtime is missing. Run: {pip_command('onnxruntime')}") from None
    return onnxruntime


def open_session(model: Path | bytes, settings: Any) -> Any:
    settings.log_severity_level = 4  # its errors are raised as well as logged
    return imported().InferenceSession(model, settings, ["CPUExecutionProvider"])


def check_exchanged(values: Iterable[Any]) -> None:
    """For a session's inputs and outputs, within `refusals`."""
    for value in values:
        if FOREIGN.search(value.type):
            raise Error(f"it has no NumPy arrays for {value.name!r}, a {value.type}")


@contextmanager
def refusals(way_out: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its exceptions have no other common base
        reason = (str(error) or repr(error)).splitlines()[0][:_MOST_LETTERS].rstrip(".")
        raise Error(f"ONNX Runtime cannot run the model: {reason}. {way_out}".rstrip()) from None
