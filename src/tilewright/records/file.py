"""Reads a file of tuning records, and appends to one."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

from tilewright.errors import Error
from tilewright.files import PathLike, appending, reading
from tilewright.records.entries import (
    VERSION,
    Config,
    Entry,
    Hardware,
    Trial,
    Verdict,
    from_json,
    to_json,
)

_MOST_LINE_BYTES = 16 << 20
_START = b'{"version"'


@dataclass(frozen=True)
class Records:
    path: PathLike
    entries: Sequence[Entry]

    def trials(self, hardware: Hardware) -> list[Trial]:
        return [e for e in self.entries if isinstance(e, Trial) and e.hardware == hardware]

    def choices(self, hardware: Hardware) -> dict[str, Config | None]:
        """The latest verdict on each task. One for the very number of threads outranks others."""
        verdicts = (e for e in self.entries if isinstance(e, Verdict))
        fitting = (verdict for verdict in verdicts if verdict.hardware.serves(hardware))
        ranked = sorted(fitting, key=lambda verdict: verdict.hardware.threads == hardware.threads)
        return {task: config for verdict in ranked for task, config in verdict.choices.items()}

    def remarks(self, hardware: Hardware, outcome: str) -> list[str]:
        """What the records did for a build, and why some of them did not apply."""
        lines = [f"The records in {self.path} {outcome}.", *self.other_hardware(hardware)]
        own = [
            e
            for e in self.entries
            if isinstance(e, Trial | Verdict) and e.hardware.serves(hardware)
        ]
        if own and isinstance(own[-1], Trial):
            lines.append("The last tuning run stopped before its verdict. Tune again to finish.")
        return lines

    def other_hardware(self, hardware: Hardware) -> Iterator[str]:
        """A remark for each."""
        measured = [e for e in self.entries if isinstance(e, Trial | Verdict)]
        for other in dict.fromkeys(e.hardware for e in measured if not e.hardware.serves(hardware)):
            differs_in_threads = replace(other, threads=hardware.threads) == hardware
            yield (
                f"The records for {other} are not used, since this is {hardware}."
                + f" Ask for {other.threads} to use them." * differs_in_threads
            )


def read_records(path: PathLike) -> Records:
    with reading(path) as file:
        return Records(path, _entries(file, path)[0])


class Log:
    """Each entry reaches the system before `append` returns, so no crash of ours loses it."""

    def __init__(self, file: BinaryIO, path: PathLike) -> None:
        self._file, self.earlier, self._separator = file, Records(path, []), b""
        if file.readable():
            file.seek(0)
            entries, whole_bytes = _entries(file, path)
            self.earlier = Records(path, entries)
            file.truncate(whole_bytes)
            file.seek(max(whole_bytes - 1, 0))
            self._separator = b"" if file.read(1) in (b"", b"\n") else b"\n"

    def append(self, entry: Entry) -> None:
        self._file.write(self._separator + json.dumps(to_json(entry)).encode() + b"\n")
        self._file.flush()
        self._separator = b""


@contextmanager
def logging_to(path: PathLike) -> Iterator[Log]:
    with appending(path) as file:
        yield Log(file, path)


def _entries(file: BinaryIO, path: PathLike) -> tuple[list[Entry], int]:
    """The entries, and the file's length without a last line that was cut off."""
    entries, length = [], 0
    for number, line in enumerate(iter(partial(file.readline, _MOST_LINE_BYTES), b""), start=1):
        if len(line) == _MOST_LINE_BYTES:
            raise _damaged(path, number, "it is longer than 16 MiB")
        if line.strip():
            try:
                content = json.loads(line.decode("utf-8-sig"))
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and b"\r" not in line and _is_beginning(line):
                    break
                raise _damaged(path, number, "it is not one JSON object in UTF-8") from None
            entries.append(_entry(content, path, number))
        length += len(line)
    return entries, length


def _is_beginning(line: bytes) -> bool:
    """Only the start of a record counts as cut off, so that no other file is ever truncated."""
    return _START.startswith(line[: len(_START)])


def _entry(content: object, path: PathLike, number: int) -> Entry:
    match content:
        case {"version": int(version)} if version > VERSION:
            raise Error(
                f"Line {number} of {path} has format version {version}, but this Tilewright reads "
                f"up to version {VERSION}. Upgrade Tilewright."
            )
        case {"version": int()}:
            try:
                return from_json(content)
            except (TypeError, ValueError, OverflowError, RecursionError) as error:
                raise _damaged(path, number, str(error)) from None
    raise _damaged(path, number, "it has no format version")


def _damaged(path: PathLike, number: int, reason: str) -> Error:
    return Error(
        f"Line {number} of {path} is not a tuning record: {reason}. Delete that line, or name "
        "the file that tuning wrote."
    )
