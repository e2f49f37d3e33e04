"""Reading and writing the user's files, with failures turned into errors."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tilewright.errors import Error

PathLike = str | os.PathLike[str]


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` only once it is complete."""
    destination = Path(path)
    partial = destination.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, destination)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()
