"""From the file that a user gives as `records` to its content, in either format."""

from collections.abc import Sequence

from tilewright.files import PathLike
from tilewright.records.autotvm import Record, is_autotvm_log, read_log
from tilewright.records.file import Records, read_records

AnyRecords = Records | Sequence[Record]


def read_any_records(path: PathLike | None) -> AnyRecords | None:
    if path is None:
        return None
    return read_log(path) if is_autotvm_log(path) else read_records(path)
