"""The disk cache may save time, but may never change a result or stop a compilation."""

import os

import pytest
from models import Net

from tilewright.compiler import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def check(operator="Neg"):
    net = Net()
    net.check(getattr(net, operator)(net.input(net.normal(5))))


def test_a_second_compilation_reuses_the_kernel(folder, monkeypatch):
    check()
    monkeypatch.setattr(cache, "ThreadPoolExecutor", lambda *_: pytest.fail("compiled again"))
    check()


@pytest.mark.parametrize("damage", [lambda c: b"", lambda c: c[:-9], lambda c: c[:99] + c[98:]])
def test_a_damaged_entry_is_replaced(folder, damage):
    check()
    (entry,) = folder.iterdir()
    content = entry.read_bytes()
    entry.write_bytes(damage(content))
    check()
    assert entry.read_bytes() == content


def test_an_entry_under_the_wrong_name_is_not_used(folder):
    check("Neg")
    check("Abs")
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    check("Neg")
    check("Abs")


def test_a_read_only_cache_is_no_obstacle(folder):
    check("Neg")
    folder.chmod(0o500)
    try:
        check("Neg")
        check("Abs")
    finally:
        folder.chmod(0o700)


def test_a_file_in_place_of_the_folder_is_left_alone(folder):
    folder.write_text("mine")
    check()
    assert folder.read_text() == "mine"


def test_trimming_keeps_the_newest_entries_and_other_files(folder):
    folder.mkdir()
    for age, name in enumerate(["a.kernel", "b.kernel", "c.kernel", "notes.txt"]):
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (1e9 - age, 1e9 - age))
    cache.trim(250)
    assert {path.name for path in folder.iterdir()} == {"a.kernel", "b.kernel", "notes.txt"}
