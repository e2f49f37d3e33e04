"""The cache folder. It only ever saves time, so every failure counts as a miss.

An entry's name is a digest of all that its content depends on, so no entry is ever updated into
another meaning, and processes need no lock: each writes whole files, and the last one stays.
"""

import hashlib
import math
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import Enum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite
import numpy as np
import platformdirs

from tilewright.errors import Error
from tilewright.files import replacing
from tilewright.hardware.cores import usable_cpus

SIZE_VARIABLE = "TILEWRIGHT_CACHE_GB"
_DEFAULT_GIGABYTES = 16
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_HASHED_AT_ONCE = 8 << 20
# Listing the folder is slow, so it is trimmed about this often in the time that it takes to fill.
_TRIMS_PER_FILL = 64
# The folder may be one that has other uses. A partial file is what a killed writer leaves.
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(kernel|model)|\.[0-9a-f]{32}\.partial")


class Kind(Enum):
    """Each has its share of the limit, so that one large model cannot push out every kernel."""

    KERNEL = 1 / 64
    MODEL = 63 / 64

    @property
    def most_bytes(self) -> int:
        return int(most_bytes() * self.value)


class Entry(NamedTuple):
    kind: Kind
    key: str

    @classmethod
    def of(cls, kind: Kind, identity: str) -> "Entry":
        """`identity` says all that the content depends on, apart from this compiler."""
        text = f"{_compiler_digest()} {identity}"
        return cls(kind, hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest())

    @property
    def path(self) -> Path:
        return folder() / f"{self.key}.{self.kind.name.lower()}"

    def read(self) -> bytes | None:
        """What `write` was given."""
        with suppress(OSError):
            stored = self.path.read_bytes() if is_on() else b""
            content = stored[_CHECKSUM_BYTES:]
            if stored[:_CHECKSUM_BYTES] == self._checksum(content):
                self.mark_used()
                return content
        return None

    def write(self, content: bytes) -> None:
        if self.has_room(len(content)):
            with suppress(Error), replacing(self.path, 0o600) as file:
                file.write(self._checksum(content) + content)
            self.mark_added(len(content))

    def has_room(self, size: int) -> bool:
        """Makes the folder. An entry never takes the last of a disk."""
        if not is_on() or size > self.kind.most_bytes:
            return False
        with suppress(OSError):
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            return os.access(folder(), os.W_OK) and 2 * size <= shutil.disk_usage(folder()).free
        return False

    def mark_used(self) -> None:
        with suppress(OSError):
            os.utime(self.path)

    def mark_added(self, size: int) -> None:
        lot = int(self.key, 16) / 16 ** len(self.key)
        if size * _TRIMS_PER_FILL >= lot * self.kind.most_bytes:
            trim(self.kind, self.kind.most_bytes)

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(self.key.encode() + content).digest()


def folder() -> Path:
    return Path(os.environ.get("TILEWRIGHT_CACHE") or platformdirs.user_cache_dir("tilewright"))


def most_bytes() -> int:
    text = os.environ.get(SIZE_VARIABLE, "").strip()
    with suppress(ValueError):
        if 0 <= (size := 1e9 * float(text or _DEFAULT_GIGABYTES)) < math.inf:
            return int(size)
    raise Error(f"{SIZE_VARIABLE} must be a number of gigabytes, or 0 for no cache, not {text!r}.")


def is_on() -> bool:
    return most_bytes() > 0


def files(kind: Kind) -> Iterator[tuple[Path, os.stat_result]]:
    """Partial ones count as models."""
    with suppress(OSError):
        for name in filter(_OWN_NAME.fullmatch, os.listdir(folder())):
            if name.endswith(".kernel") == (kind is Kind.KERNEL):
                with suppress(OSError):  # another process may be trimming too
                    yield (path := folder() / name), path.stat()


def trim(kind: Kind, size: int) -> None:
    """Deletes the entries that were used longest ago, until the rest fit."""
    for path, status in sorted(files(kind), key=lambda file: -file[1].st_mtime_ns):
        size -= max(status.st_size, 1)
        if size < 0:
            with suppress(OSError):
                path.unlink()


def digest(*contents: memoryview) -> str:
    """Of bytes that may run to gigabytes, so threads share them."""
    pieces = [
        content[start : start + _HASHED_AT_ONCE]
        for content in contents
        for start in range(0, len(content), _HASHED_AT_ONCE)
    ]
    whole = hashlib.sha256(str(list(map(len, contents))).encode())
    with ThreadPoolExecutor(usable_cpus()) as pool:
        each = pool.map if sum(map(len, pieces)) > _HASHED_AT_ONCE else map
        for part in each(hashlib.sha256, pieces):
            whole.update(part.digest())
    return whole.hexdigest()


@cache
def _compiler_digest() -> str:
    """The version number would miss an edited or a newer clone."""
    whole = hashlib.sha256(f"{llvmlite.__version__} {np.__version__}".encode())
    for parent, folders, names in os.walk(Path(__file__).parent):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            with suppress(OSError):  # an editor's file may come and go
                whole.update(Path(parent, name).read_bytes())
    return whole.hexdigest()
