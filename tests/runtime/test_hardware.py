"""What the system says of cores, caches and limits, from made-up answers and from the real one."""

import os
import struct

import psutil
import pytest

from tilewright import target
from tilewright.hardware import cores, topology
from tilewright.hardware.processors import KIB, PROCESSORS
from tilewright.runtime.pool import thread_count
from tilewright.target import Machine


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def linux(root, cpus):
    """Each CPU has its siblings, and for each cache a type, a level, a size and who shares it."""
    folder = root / "sys/devices/system/cpu"
    write(folder, {"cpufreq/boost": "1", f"cpu{len(cpus)}/online": "0"})
    for cpu, (siblings, *caches) in enumerate(cpus):
        write(folder, {f"cpu{cpu}/topology/thread_siblings_list": siblings})
        for number, facts in enumerate(caches):
            names = ("type", "level", "size", "shared_cpu_list")
            files = dict(zip(names, facts.split(), strict=False))
            write(folder / f"cpu{cpu}/cache/index{number}", files)
    return topology.of_linux(root)


def core(cpus, level1, level2, sharing=None):
    caches = f"Data 1 {level1}K {cpus}", f"Unified 2 {level2}K {sharing or cpus}"
    return cpus, f"Instruction 1 256K {cpus}", *caches, "Unified 3 32768K 0-7"


def facts(found):
    every = frozenset().union(*found.cores)
    return found.core_count(every), found.cache_bytes(1) // KIB, found.cache_bytes(2) // KIB


TWO_THREADS_A_CORE = [core(f"{n % 4},{n % 4 + 4}", 48, 1024) for n in range(8)]
LARGE_THEN_SMALL = [core("0-1", 48, 1280)] * 2 + [core(n, 32, 2048, "2-5") for n in "2345"]
SMALL_THEN_LARGE = [core("0", 32, 128), core("1", 32, 128), core("2", 64, 512)]


@pytest.mark.parametrize(
    ("cpus", "expected"),
    [
        (TWO_THREADS_A_CORE, (4, 48, 1024)),
        (LARGE_THEN_SMALL, (5, 48, 1280)),
        (SMALL_THEN_LARGE, (3, 64, 512)),
        ([core(n, 32, 2048, "0-3") for n in "0123"], (4, 32, 512)),
        ([("0", "Data 1", "Unified 2 unknown 0", "Unified 2 512K"), ("1",)], (2, 0, 0)),
        ([], (0, 0, 0)),
    ],
)
def test_linux(tmp_path, cpus, expected):
    assert facts(linux(tmp_path, cpus)) == expected


APPLE = {"l1dcachesize": 128 * KIB, "l2cachesize": 12288 * KIB, "cpusperl2": 4}
INTEL = {"l1dcachesize": 32 * KIB, "l2cachesize": 256 * KIB, "cpusperl2": 2}


@pytest.mark.parametrize(
    ("physical", "caches", "expected"),
    [(8, APPLE, (8, 128, 3072)), (4, INTEL, (4, 32, 256)), (4, {}, (4, 0, 0))],
)
def test_macos(monkeypatch, physical, caches, expected):
    settings = {f"hw.perflevel0.{name}": value for name, value in caches.items()}
    settings |= {"hw.logicalcpu": 8, "hw.physicalcpu": physical}
    monkeypatch.setattr(topology, "_sysctl", lambda name: settings.get(name, 0))
    assert facts(topology.of_macos()) == expected


def test_windows():
    def record(kind, body, mask, group):
        return struct.pack("<II", kind, 24 + len(body)) + body + struct.pack("<QH6x", mask, group)

    def cache(level, size, content, mask):
        return record(2, struct.pack("<BBHII18xH", level, 8, 64, size * KIB, content, 1), mask, 1)

    places = (0b11, 0), (0b11, 1), (0b1100, 1)
    records = [record(0, struct.pack("<BB20xH", 1, 0, 1), *place) for place in places]
    records += [cache(1, 64, 1, 0b11), cache(1, 48, 2, 0b11), cache(2, 2048, 0, 0b1111)]
    records.append(record(3, bytes(24), 0b1111, 1))  # a package
    assert facts(topology.of_windows(b"".join(records))) == (3, 48, 1024)


def test_this_machine_agrees_with_psutil():
    count, *_ = facts(topology.topology())
    assert count == psutil.cpu_count(logical=False)
    assert 1 <= thread_count(None) <= min(count, cores.usable_cpus())


def test_the_table_serves_only_named_targets_and_a_silent_system(tmp_path, monkeypatch):
    def sizes(owner):
        return owner.level1_bytes // KIB, owner.level2_bytes // KIB

    monkeypatch.setattr(target, "topology", lambda: linux(tmp_path / "odd", [core("0", 40, 768)]))
    assert sizes(Machine("llvm")) == (40, 768)
    assert sizes(Machine("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell")) == (32, 256)
    monkeypatch.setattr(target, "topology", lambda: linux(tmp_path / "silent", []))
    assert sizes(Machine("llvm")) == sizes(PROCESSORS[Machine("llvm").cpu])


@pytest.mark.parametrize(
    ("cpus", "allowed", "quota", "expected"),
    [
        (TWO_THREADS_A_CORE, range(8), "max", 4),
        (TWO_THREADS_A_CORE, (0, 1, 2), "max", 3),
        (TWO_THREADS_A_CORE, (0, 4, 5), "max", 2),
        (TWO_THREADS_A_CORE, range(8), "300000", 3),
        (TWO_THREADS_A_CORE, range(8), "600000", 4),
        (LARGE_THEN_SMALL, range(6), "max", 5),
        ([], range(8), "max", 8),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, cpus, allowed, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    monkeypatch.setattr(cores, "topology", lambda: linux(tmp_path, cpus))
    write(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{quota} 100000"})
    assert cores.usable_cores(tmp_path) == expected


VERSION_1 = {"cpu,cpuacct/job/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (None, {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/a/b:c", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "800000 100000"}, 3),
        ("0::/outside/the/container", {"cpu.max": "400000 100000"}, 4),
        ("3:cpu,cpuacct:/job", {**VERSION_1, "cpu,cpuacct/job/cpu.cfs_quota_us": "500000"}, 5),
        ("3:cpu,cpuacct:/job", {**VERSION_1, "cpu,cpuacct/job/cpu.cfs_quota_us": "-1"}, 16),
        ("nonsense\n1:cpu:\n0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "100000 0"}, 16),
    ],
)
def test_usable_cpus_obeys_control_groups(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    write(tmp_path, tree | ({"proc/self/cgroup": groups} if groups else {}))
    assert cores.usable_cpus(tmp_path) == expected
