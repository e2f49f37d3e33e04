"""The weights file of an export: a header, and then each distinct weight once.

Only its own library can read it, since that holds the table of contents.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from tilewright.runtime.memory import Array

MAGIC = b"TWWEIGHT"
_VERSION = 1
_ALIGNMENT = 64


@dataclass(frozen=True)
class StoredWeight:
    offset: int
    size: int  # with the zeros that fill its last cache line
    checksum: int  # the sum of its 64-bit words


class WeightsFile:
    def __init__(self, variants: Sequence[Sequence[Array]]) -> None:
        self.size, self._contents = _ALIGNMENT, list[Array]()
        self._stored: dict[bytes, StoredWeight] = {}
        self.tables = [list(map(self._add, weights)) for weights in variants]
        identity = hashlib.sha256(b"".join(self._stored)).digest()
        self.header = (MAGIC + _VERSION.to_bytes(8, "little") + identity).ljust(_ALIGNMENT, b"\0")

    def write(self, file: BinaryIO) -> None:
        file.write(self.header)
        for weight in self._contents:
            file.write(weight.data)
            file.write(bytes(-len(weight) % _ALIGNMENT))

    def _add(self, weight: Array) -> StoredWeight:
        if (digest := hashlib.sha256(weight.data).digest()) not in self._stored:
            whole, rest = np.split(weight, [len(weight) // 8 * 8])
            total = int(whole.view("<u8").sum()) + int.from_bytes(rest.tobytes(), "little")
            size = len(weight) + -len(weight) % _ALIGNMENT
            self._stored[digest] = StoredWeight(self.size, size, total % 2**64)
            self._contents.append(weight)
            self.size += size
        return self._stored[digest]
