"""Which code this process can run: its system, its architecture and its instructions."""

import ctypes
import errno
import os
from functools import cache

from tilewright.errors import Error
from tilewright.runtime import llvm
from tilewright.runtime.program import Platform

# LLVM does not look for these. Each is a bit of an entry in Linux's auxiliary vector, which exports
# read too. /proc/cpuinfo may be missing in a sandbox, and describe another CPU under an emulator.
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_EXTENSIONS = {"dotprod": (_AT_HWCAP, 20), "bf16": (_AT_HWCAP2, 14)}
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@cache
@llvm.uninterrupted
def triple() -> str:
    return str(llvm.binding().get_process_triple())


def architecture(triple: str) -> str:
    name = triple.split("-")[0]
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def system(triple: str) -> str:
    return next((name for name in ("linux", "windows") if name in triple), "macos")


@llvm.uninterrupted
def cpu_name() -> str:
    return str(llvm.binding().get_host_cpu_name())


@cache
@llvm.uninterrupted
def features() -> frozenset[str]:
    if architecture(triple()) == "x86_64":
        found = llvm.binding().get_host_cpu_features()
        return frozenset(name for name, is_on in found.items() if is_on)
    if system(triple()) == "macos":
        return frozenset({"dotprod"})  # as all of Apple's have
    if system(triple()) == "windows":
        return frozenset()
    read = ctypes.CDLL(None).getauxval
    read.argtypes, read.restype = [ctypes.c_ulong], ctypes.c_ulong
    return frozenset(name for name, (key, bit) in _ARM_EXTENSIONS.items() if read(key) >> bit & 1)


def check_can_run(platform: Platform) -> None:
    wanted, here = (f"{system(t)} on {architecture(t)}" for t in (platform.triple, triple()))
    advice = "Compile it again on this machine, or for a target that this machine can run."
    if wanted != here:
        raise Error(f"The model was compiled for {wanted}, but this is {here}. {advice}")
    if missing := sorted(set(platform.features) - features()):
        raise Error(f"The model needs {', '.join(missing)}, which this CPU lacks. {advice}")


def obtain_permissions(platform: Platform) -> None:
    """Linux ends a process that uses AMX's tiles unasked. Its leave holds for all the threads."""
    uses_tiles = any(feature.startswith("amx-") for feature in platform.features)
    if uses_tiles and system(triple()) == "linux" and (failure := _request_tiles()):
        cause = (
            "A thread has a signal stack that is too small for them. Enlarge it"
            if failure == errno.ENOSPC
            else "They need Linux 5.16 or later, and a sandbox that allows arch_prctl. Provide that"
        )
        raise Error(
            f"Linux refuses this process AMX's tile registers ({os.strerror(failure)}). {cause}, "
            "or compile the model without AMX in -mattr."
        )


def _request_tiles() -> int:
    """The number of the error, or 0."""
    arguments = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return ctypes.get_errno() if ctypes.CDLL(None, use_errno=True).syscall(*arguments) else 0
