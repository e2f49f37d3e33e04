"""How much of this machine the process may use."""

import math
import os
import re
import sys
from pathlib import Path, PurePosixPath

import psutil

from tilewright.hardware.topology import WINDOWS_GROUP, Cpus, text_of, topology


def usable_cpus(root: Path = Path("/")) -> int:
    """How many CPUs the affinity mask and the container's quota leave to this process."""
    return max(1, math.floor(min([len(_allowed_cpus()), *_quotas(root)])))


def usable_cores(root: Path = Path("/")) -> int:
    """The same in physical cores. One thread's kernels fill a core's vector units and caches."""
    return min(topology().core_count(_allowed_cpus()), usable_cpus(root))


def _allowed_cpus() -> Cpus:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    known = frozenset().union(*topology().cores) or frozenset(range(os.cpu_count() or 1))
    if sys.platform == "win32" and max(known) < WINDOWS_GROUP:  # a mask covers only one group
        return frozenset(psutil.Process().cpu_affinity())
    return known


def _quotas(root: Path) -> list[float]:
    """The CPU limits of the process's control groups and of their ancestors."""
    quotas = []
    for entry in text_of(root / "proc/self/cgroup").splitlines():
        if not (fields := re.fullmatch(r"\d+:([^:]*):(/.*)", entry)):
            continue
        controllers, path = fields.groups()
        for group in (PurePosixPath(path), *PurePosixPath(path).parents):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # version 2, version 1
            numbers = " ".join(text_of(folder / name) for name in names).split()
            if len(numbers) == 2 and all(n.isdigit() and int(n) for n in numbers):
                quotas.append(int(numbers[0]) / int(numbers[1]))
    return quotas
