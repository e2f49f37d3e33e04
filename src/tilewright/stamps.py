"""Tells whether files have changed, without reading them."""

import ctypes
import os
import sys
from collections.abc import Iterable
from pathlib import Path

_FILE_BASIC_INFO = 0


def stamps(paths: Iterable[Path | str]) -> dict[str, list[int] | None]:
    """None stands for a file that is missing."""
    return {str(path): _stamp(path) for path in paths}


def _stamp(path: Path | str) -> list[int] | None:
    try:
        status = os.stat(path)
        return [status.st_size, status.st_mtime_ns, _change_time(path, status)]
    except OSError:
        return None


def _change_time(path: Path | str, status: os.stat_result) -> int:
    """Unlike the modification time, it is not restored by `cp -p` or `tar`."""
    if sys.platform != "win32":
        return status.st_ctime_ns
    # On Windows `st_ctime` is the time of creation, which outlasts even replacing the file.
    import msvcrt

    # The times of creation, access, modification and change, and then the attributes.
    fields = (ctypes.c_int64 * 5)()
    with open(path, "rb") as file:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
        query = ctypes.WinDLL("kernel32").GetFileInformationByHandleEx
        # A failure leaves zero, so that the size and the modification time still count.
        query(handle, _FILE_BASIC_INFO, fields, ctypes.sizeof(fields))
    return fields[3]
