"""Reading and writing the user's files, with failures turned into errors."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from tilewright.errors import Error

PathLike = str | os.PathLike[str]


def cache_folder() -> Path:
    return Path(os.environ.get("TILEWRIGHT_CACHE") or platformdirs.user_cache_dir("tilewright"))


def _checked(path: PathLike) -> Path:
    """`open` would take a number for a file descriptor, and then close it."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"A path is a string or a pathlib.Path, not {type(path).__name__}.")
    if "\0" in os.fspath(path):
        raise Error(f"The path {path!r} holds a null character.")
    return Path(path)


def make_folder(path: PathLike) -> Path:
    try:
        _checked(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"Cannot make the folder {path}: {error.strerror or error}.") from None
    return Path(path)


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    try:
        with open(_checked(path), "rb") as file:
            yield file
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from None


@contextmanager
def appending(path: PathLike) -> Iterator[BinaryIO]:
    """A file that can be read, and whose writes all go to its end."""
    try:
        with open(_checked(path), "a+b") as file:
            yield file
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror or error}.") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` only once it is complete."""
    destination = _checked(path)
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
