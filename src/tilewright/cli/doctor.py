"""`tilewright doctor`."""

import json
import platform
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated

import typer

from tilewright import cache, console
from tilewright.cli.probes import PROBES, REFUSED
from tilewright.errors import extra_command

_PACKAGES = ("tilewright", "llvmlite", "numpy", "onnx")
_PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool | None  # None for a back end that is not installed
    detail: str
    cure: str | None = None


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Compile and run a small kernel on each back end, and give the cure for any that fails."""
    versions = {"python": platform.python_version(), **{p: _version(p) for p in _PACKAGES}}
    findings = list(map(_examine, PROBES))
    is_well = all(finding.ok is not False for finding in findings)
    findings.append(_examine_cache())
    if as_json:
        report = {"ok": is_well, "versions": versions, "checks": list(map(asdict, findings))}
        print(json.dumps(report, indent=2))
    else:
        console.say(", ".join(f"{name} {number}" for name, number in versions.items()))
        for finding in findings:
            status = {True: "ok", False: "FAILED", None: "absent"}[finding.ok]
            console.say(f"{status:7}{finding.name}: {finding.detail}")
            if finding.cure:
                console.say(f"       cure: {finding.cure}")
    raise typer.Exit(0 if is_well else 1)


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "missing"


def _examine(name: str) -> Finding:
    """In its own process, since a broken LLVM or driver may end it."""
    if name == "cuda" and platform.system() == "Darwin":
        return Finding(name, None, "NVIDIA has no CUDA for macOS")
    if (extra := PROBES[name].extra) and _version(extra) == "missing":
        return Finding(name, None, "its extra is not installed", extra_command(name))
    command = [sys.executable, "-P", "-X", "utf8", "-m", "tilewright.cli.probes", name]
    try:
        probe = subprocess.run(
            command,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Finding(name, False, f"no answer in {_PATIENCE_SECONDS} s", PROBES[name].cure)
    if probe.returncode == 0:
        return Finding(name, True, probe.stdout.strip())
    if probe.returncode == REFUSED and probe.stdout:
        cause, _, cure = probe.stdout.strip().partition(". ")
        return Finding(name, False, cause, cure or PROBES[name].cure)
    *_, cause = [
        f"its process ended with code {probe.returncode}",
        *probe.stderr.strip().splitlines(),
    ]
    return Finding(name, False, cause, PROBES[name].cure)


def _examine_cache() -> Finding:
    if not cache.is_on():
        return Finding("cache", True, f"off, since {cache.SIZE_VARIABLE} is 0")
    folder = cache.folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cure = "Set TILEWRIGHT_CACHE to a writable folder. Until then, compiling is only slower."
        return Finding("cache", False, f"{folder}: {error.strerror}", cure)
    return Finding("cache", True, str(folder))
