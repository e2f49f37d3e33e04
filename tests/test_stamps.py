"""Stamps of files, which decide whether a kept model is stale."""

import os
import time

import pytest

from tilewright.stamps import stamps


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_change_shows_though_the_size_and_the_modification_time_are_kept(tmp_path, is_replaced):
    path = tmp_path / "权重 é"
    path.write_bytes(b"old")
    os.utime(path, (1, 1))
    before = stamps([path])
    time.sleep(0.05)  # file times come from a coarse clock
    assert path.read_bytes() == b"old" and stamps([path]) == before
    if is_replaced:
        path.unlink()
    path.write_bytes(b"new")
    os.utime(path, (1, 1))
    assert stamps([path]) != before


def test_a_missing_file_has_no_stamp(tmp_path):
    assert stamps([tmp_path / "absent"]) == {str(tmp_path / "absent"): None}
