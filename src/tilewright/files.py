"""Reading and writing the user's files, with failures turned into errors."""

import io
import os
import stat
import sys
import uuid
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import platformdirs

from tilewright.errors import Error

PathLike = str | os.PathLike[str]
# The files that something was made from: what each is to the user, by its real path.
Sources = Mapping[Path, str]


def credentials_file(given: PathLike | None) -> Path:
    return _checked(given or platformdirs.user_config_path("tilewright") / "fleet.pem")


def _checked(path: PathLike) -> Path:
    """`open` would take a number for a file descriptor, and then close it."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"A path is a string or a pathlib.Path, not {type(path).__name__}.")
    if "\0" in os.fspath(path):
        raise Error(f"The path {path!r} holds a null character.")
    return Path(path)


def real_path(path: PathLike) -> Path:
    return Path(os.path.realpath(_checked(path)))


def titled(title: str, *paths: PathLike | None) -> dict[Path, str]:
    """As `Sources`, which stay right when the working folder changes."""
    return {real_path(path): title for path in paths if path is not None}


def check_outputs(outputs: Iterable[PathLike | None], sources: Sources) -> None:
    """Refuse an output that is a source or another output, or that cannot be written."""
    taken = {_identity(path): title for path, title in sources.items() if os.path.isfile(path)}
    for output in outputs:
        if output is None:
            continue
        with _naming_failure(output):
            if (identity := _identity(output)) in taken:
                raise Error(
                    f"Writing to {output} would destroy the {taken[identity]}. "
                    "Choose another output."
                )
            if identity is not None:
                taken[identity] = f"other output, {output}"
            if not _is_stream(_checked(output)):
                _writable_status(real_path(output))


def _identity(path: PathLike) -> Hashable:
    """Equal for all the names of a file. A pipe or a device has none, and nothing to lose."""
    # Only the first finds what /dev/stdout leads to, and only the second finds absent/../model.
    for spelling in (_checked(path), real_path(path)):
        with suppress(OSError):
            status = spelling.stat()
            return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
    return real_path(path)


def is_standard_output(path: PathLike) -> bool:
    """A terminal or the null device does not count, since nothing is read back from those."""
    with suppress(OSError):
        status = _checked(path).stat()
        return not stat.S_ISCHR(status.st_mode) and os.path.samestat(status, os.fstat(1))
    return False


def make_folder(path: PathLike) -> Path:
    try:
        folder = real_path(path) if _checked(path).is_symlink() else Path(path)
        folder.mkdir(parents=True, exist_ok=True)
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
    """A file whose writes all go to its end. It is `readable`, unless it is a pipe or a device."""
    with _naming_failure(path), open(path, "ab" if _is_stream(_checked(path)) else "a+b") as file:
        yield file


@contextmanager
def replacing(path: PathLike, new_mode: int = 0o666) -> Iterator[BinaryIO]:
    """Write a file that takes the place of the one that `path` leads to only once it is complete.

    It gets the old one's mode, or `new_mode` if there is none. A pipe or a device is written into.
    """
    with _naming_failure(path):
        if _is_stream(_checked(path)):
            with io.BufferedWriter(_Stream(path, "w")) as stream:
                yield stream
            return
        destination = real_path(path)
        old = _writable_status(destination)
        unfinished = destination.parent / f".{uuid.uuid4().hex}.partial"
        # Private at first, since it may not have the old one's group yet.
        opener = partial(os.open, mode=old.st_mode & stat.S_IRWXU if old else new_mode)
        try:
            with open(unfinished, "xb", opener=opener) as file:
                yield file
            if old:
                _copy_permissions(old, unfinished)
            os.replace(unfinished, destination)
        finally:
            with suppress(OSError):
                unfinished.unlink()


class _Stream(io.FileIO):
    """The null device claims to seek but stays at 0, from which zipfile gets negative sizes."""

    def seekable(self) -> bool:
        return False

    def tell(self) -> int:
        raise io.UnsupportedOperation("a stream has no position")


def _is_stream(path: Path) -> bool:
    """Also a plain file that its reader holds open, and so would not find under a name."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return False
    if stat.S_ISREG(status.st_mode):
        return path.is_symlink() and (status.st_nlink == 0 or is_standard_output(path))
    return not stat.S_ISDIR(status.st_mode)


def _writable_status(destination: Path) -> os.stat_result | None:
    """None for a new file. Renaming asks only the folder, and would replace a read-only file."""
    try:
        status = destination.stat()
    except FileNotFoundError:
        destination.parent.stat()
        return None
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is not a file. Name a file")
    if not os.access(destination, os.W_OK):
        raise OSError("it is read-only. Allow writing, or choose another output")
    return status


def _copy_permissions(old: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # only root may give a file away
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)
    with suppress(PermissionError):  # FAT and the like have one mode for all files
        path.chmod(stat.S_IMODE(old.st_mode))


@contextmanager
def _naming_failure(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror or error}.") from None
