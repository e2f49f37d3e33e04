"""`tvm.contrib.download`."""

import os
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tilewright import console
from tilewright.errors import Error
from tilewright.files import PathLike, make_folder, replacing

__all__ = ["download", "download_testdata"]

_TIMEOUT_SECONDS = 60


def download(url: str, path: PathLike, overwrite: bool = False) -> None:
    if Path(path).exists() and not overwrite:
        return
    console.note(f"Downloading {url} to {path}.")
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read()
    except (HTTPException, OSError, ValueError) as error:
        raise Error(f"Cannot download {url}: {error}. Put the file at {path} yourself.") from None
    make_folder(Path(path).parent)
    with replacing(path) as file:
        file.write(content)


def download_testdata(
    url: str, relpath: str, module: str | Sequence[str] | None = None, overwrite: bool = False
) -> str:
    """Into TVM's own folder, so that what it fetched is found."""
    root = os.environ.get("TEST_DATA_ROOT_PATH") or Path.home() / ".tvm_test_data"
    path = Path(root, *([module] if isinstance(module, str) else module or ()), relpath)
    download(url, path, overwrite)
    return str(path)
