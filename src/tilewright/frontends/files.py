"""A model's files as bytes. The cache knows a model by these, so they need no `onnx`."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright.errors import Error
from tilewright.files import PathLike, Sources, reading, titled
from tilewright.runtime.memory import Array, allocate

Bytes = bytes | bytearray | memoryview

# Protobuf's limit. Larger models keep their weights in external files.
_MOST_FILE_BYTES = 2**31 - 1
_MOST_READ_BYTES = 1 << 24
_RELAY_BEGINNING = re.compile(r"\s*(#\s*\[\s*version|v0\.0\.[0-9]|def\s+@|free_var\s|//|/\*)")


def is_relay_file(path: PathLike) -> bool:
    with reading(path) as file:
        beginning = file.read(256).decode("utf-8-sig", errors="replace")
    return Path(path).suffix.lower() == ".relay" or bool(_RELAY_BEGINNING.match(beginning))


class DataFiles:
    """The files beside a model. A module may compile again long after they have been rewritten, so
    it reads from copies."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.contents: dict[Path, Array] = {}  # by their paths within the folder
        self.sources: dict[Path, str] = {}

    def content(self, location: Path) -> Array:
        assert self.folder is not None
        if location not in self.contents:
            self.contents[location] = _private_copy(self.folder / location)
            self.sources |= titled("model's external data", self.folder / location)
        return self.contents[location]


@dataclass(frozen=True)
class OnnxFile:
    content: memoryview
    title: str  # for messages
    data: DataFiles
    own_source: Sources

    @classmethod
    def read(cls, source: PathLike | Bytes) -> "OnnxFile":
        if isinstance(source, Bytes):
            return cls(memoryview(bytes(source)), "The model", DataFiles(None), {})
        data = DataFiles(Path(source).parent)
        return cls(_content(source), str(source), data, titled("model", source))

    @property
    def sources(self) -> Sources:
        """With the external data that has been read."""
        return {**self.data.sources, **self.own_source}


def _content(path: PathLike) -> memoryview:
    with reading(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > _MOST_FILE_BYTES:
            raise Error(f"{path} is over 2 GB, which no ONNX file is. Save it with external data.")
        # Read and not mapped, since the file may be rewritten while the model is still in use.
        content = allocate(size, str(path)).data
        return content[: file.readinto(content)]  # type: ignore[attr-defined]


def _private_copy(path: Path) -> Array:
    """A large one is a nameless file, which the system need not keep in memory."""
    with open(path, "rb") as source:
        if (size := path.stat().st_size) > _MOST_READ_BYTES:
            with suppress(OSError), tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(source, copy, _MOST_READ_BYTES)
                return np.asarray(np.memmap(copy, np.uint8, "r"))
            source.seek(0)
        content = allocate(size, str(path))
        return content[: source.readinto(content.data)]
