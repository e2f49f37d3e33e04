"""Asks the system which CPUs share a core, and what caches the cores have.

A CPU is what the system runs a thread on, and goes by the system's number.
"""

import ctypes
import re
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tilewright.hardware.processors import KIB, Processor

Cpus = frozenset[int]

WINDOWS_GROUP = 64  # Windows numbers its CPUs in groups of at most this many
# The parts of SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX that matter here.
_RECORD = struct.Struct("<II")  # its kind, its size
_CORE_RECORD = struct.Struct("<32xQH")  # the mask of its CPUs, their group
_CACHE_RECORD = struct.Struct("<8xB3xII20xQH")  # its level, bytes and type, and the same
_CORE, _CACHE, _ALL_KINDS = 0, 2, 0xFFFF
_UNIFIED, _DATA = 0, 2


@dataclass(frozen=True)
class Cache:
    """One that holds data."""

    level: int
    bytes: int
    cpus: Cpus


@dataclass(frozen=True)
class Topology:
    """Either part is empty if the system does not say."""

    cores: frozenset[Cpus]
    caches: frozenset[Cache]

    def core_count(self, cpus: Cpus) -> int:
        """How many cores these lie on. A CPU of which nothing is known counts as one."""
        unknown = cpus.difference(*self.cores)
        return sum(not core.isdisjoint(cpus) for core in self.cores) + len(unknown)

    def cache_bytes(self, level: int) -> int:
        """One core's part, or 0. Where cores differ, it is that of the large ones."""
        caches = (own for own in self.caches if own.level == level and own.cpus)
        return max((own.bytes // self.core_count(own.cpus) for own in caches), default=0)

    def with_caches(self, processor: Processor) -> Processor:
        return replace(
            processor,
            level1_bytes=self.cache_bytes(1) or processor.level1_bytes,
            level2_bytes=self.cache_bytes(2) or processor.level2_bytes,
        )


@cache
def topology() -> Topology:
    if sys.platform == "win32":
        return of_windows(_windows_records())
    return of_macos() if sys.platform == "darwin" else of_linux(Path("/"))


def of_linux(root: Path) -> Topology:
    folders = {int(f.name[3:]): f for f in root.glob("sys/devices/system/cpu/cpu[0-9]*")}
    cores = {_listed(folder / "topology/thread_siblings_list") for folder in folders.values()}
    online = sorted(frozenset().union(*cores) & folders.keys())
    # Cores of one kind are numbered together, and asking about all would take thousands of files.
    caches = (own for cpu in online[:1] + online[-1:] for own in _linux_caches(folders[cpu]))
    return Topology(frozenset(filter(None, cores)), frozenset(caches))


def _linux_caches(cpu: Path) -> Iterator[Cache]:
    for folder in cpu.glob("cache/index*"):
        facts = " ".join(text_of(folder / name) for name in ("type", "level", "size"))
        if found := re.fullmatch(r"(?:Data|Unified) (\d+) (\d+)K", facts):
            yield Cache(int(found[1]), int(found[2]) * KIB, _listed(folder / "shared_cpu_list"))


def _listed(path: Path) -> Cpus:
    """From a text such as 0-3,8."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text_of(path))
    return frozenset(n for first, last in ranges for n in range(int(first), int(last or first) + 1))


def text_of(path: Path) -> str:
    """Empty if the system has no such file, or hides it."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def of_macos() -> Topology:
    """It gives only counts, and no thread can choose its CPU, so any numbering will do."""
    cpus, cores = _sysctl("hw.logicalcpu"), _sysctl("hw.physicalcpu")
    width = cpus // cores if cores else 1
    sharing = _sysctl("hw.perflevel0.cpusperl2")  # level 0 has the fastest cores
    caches = {
        Cache(1, _sysctl("hw.perflevel0.l1dcachesize"), frozenset(range(width))),
        Cache(2, _sysctl("hw.perflevel0.l2cachesize"), frozenset(range(sharing))),
    }
    groups = (frozenset(range(core * width, (core + 1) * width)) for core in range(cores))
    return Topology(frozenset(groups), frozenset(caches))


def _sysctl(name: str) -> int:
    """0 if there is no such setting. One of 32 bits fills the lower half."""
    value, size = ctypes.c_int64(), ctypes.c_size_t(8)
    read = ctypes.CDLL(None).sysctlbyname
    read(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def of_windows(records: bytes) -> Topology:
    cores, caches, place = set(), set(), 0
    while place < len(records):
        kind, size = _RECORD.unpack_from(records, place)
        if kind == _CORE:
            cores.add(_masked(*_CORE_RECORD.unpack_from(records, place)))
        elif kind == _CACHE:
            level, capacity, content, mask, group = _CACHE_RECORD.unpack_from(records, place)
            if content in (_UNIFIED, _DATA):
                caches.add(Cache(level, capacity, _masked(mask, group)))
        place += size
    return Topology(frozenset(cores), frozenset(caches))


def _masked(mask: int, group: int) -> Cpus:
    return frozenset(group * WINDOWS_GROUP + bit for bit in range(WINDOWS_GROUP) if mask >> bit & 1)


def _windows_records() -> bytes:
    read, size = ctypes.CDLL("kernel32").GetLogicalProcessorInformationEx, ctypes.c_ulong()
    read(_ALL_KINDS, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    return records.raw[: size.value] if read(_ALL_KINDS, records, ctypes.byref(size)) else b""
