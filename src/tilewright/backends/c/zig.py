"""The C compiler and the linkers of the Zig wheel. The system's own are never used."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from tilewright import cache
from tilewright.errors import Error, missing_extra
from tilewright.runtime import host

_OLDEST_GLIBC = "2.17"
# With the C library that is a part of it.
_WINDOWS_10 = ("-D_WIN32_WINNT=0x0A00", "-D__MSVCRT_VERSION__=0xE00", "-D__CRT__NO_INLINE")
_SHOWN_LINES = 5


def program(need: str = "Compiling C") -> Path:
    if (package := find_spec("ziglang")) is None or package.origin is None:
        raise missing_extra(need, "export", "ziglang is not installed")
    return Path(package.origin).with_name("zig")


def target(triple: str) -> str:
    libc = "musl" if "musl" in triple else f"gnu.{_OLDEST_GLIBC}"
    system = {"linux": f"linux-{libc}", "windows": "windows-gnu", "macos": "macos"}
    return f"{host.architecture(triple)}-{system[host.system(triple)]}"


def compiler(triple: str) -> list[str]:
    """The first arguments of a command that compiles C."""
    flags = ["-target", target(triple), "-O2", "-g0"]
    if host.system(triple) != "windows":
        return ["cc", *flags, "-fPIC"]
    # Zig's bare Clang, since `zig cc` locks files in a way that wine lacks.
    for headers in ("lib/include", "lib/libc/include/any-windows-any"):
        flags += ["-isystem", str(program().parent / headers)]
    return ["clang", "-nostdinc", *flags, *_WINDOWS_10]


def cache_folder() -> str:
    """Zig builds its stand-ins for each system's C library once, and keeps them there."""
    return os.environ.get("ZIG_GLOBAL_CACHE_DIR") or os.path.abspath(cache.folder() / "zig")


def run(arguments: Sequence[str], folder: Path) -> str:
    """Gives its first errors as indented lines, or nothing if it succeeds."""
    caches = {"ZIG_GLOBAL_CACHE_DIR": cache_folder(), "ZIG_LOCAL_CACHE_DIR": str(folder / "cache")}
    result = subprocess.run(
        [program(), *arguments],
        cwd=folder,
        env=os.environ | caches,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if not result.returncode:
        return ""
    lines = [line for line in result.stderr.splitlines() if "error" in line.lower()]
    return "".join(f"\n  {line[:200]}" for line in lines[:_SHOWN_LINES] or ["(no message)"])


@lru_cache(maxsize=64)
def llvm_text(
    source: str, triple: str, features: frozenset[str], flags: tuple[str, ...] = ()
) -> str:
    """Of C, or of C++ if it has `extern "C"`, as the sources of TVM's scripts do."""
    name = "source.cpp" if 'extern "C"' in source else "source.c"
    command = [*compiler(triple), "-fno-stack-protector", "-fno-exceptions", *flags]
    for feature in sorted(features):
        command += ["-Xclang", "-target-feature", "-Xclang", f"+{feature}"]
    with tempfile.TemporaryDirectory(prefix="tilewright-") as scratch:
        (folder := Path(scratch)).joinpath(name).write_text(source, encoding="utf-8")
        if errors := run([*command, "-S", "-emit-llvm", name, "-o", "source.ll"], folder):
            raise Error(f"The C source does not compile:{errors}")
        return folder.joinpath("source.ll").read_text(encoding="utf-8")
