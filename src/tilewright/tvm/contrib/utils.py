"""`tvm.contrib.utils`."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from tilewright.tvm.absences import Partial

__all__ = ["tempdir"]


class TempDirectory(Partial):
    """It lasts until `remove` or the end of the process, since scripts often keep only a path."""

    def __init__(self) -> None:
        self.temp_dir = tempfile.mkdtemp(prefix="tilewright-")
        self.path = Path(self.temp_dir)
        atexit.register(self.remove)

    def relpath(self, name: str) -> str:
        return os.path.join(self.temp_dir, name)

    def listdir(self) -> list[str]:
        return os.listdir(self.temp_dir)

    def remove(self) -> None:
        shutil.rmtree(self.temp_dir, ignore_errors=True)

    def __truediv__(self, name: str) -> Path:
        return self.path / name


tempdir = TempDirectory
