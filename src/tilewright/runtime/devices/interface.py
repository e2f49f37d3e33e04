"""What the runtime asks of a GPU. Memory on a device is reached by integer addresses."""

import os
import platform
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

from tilewright.errors import Error, missing_extra
from tilewright.runtime.memory import Array, format_bytes
from tilewright.runtime.program import DeviceCode, Gpu

# A device's number, or a part of its name.
Choice = int | str | None

_SHOWN_DIAGNOSTICS, _LONGEST_DIAGNOSTIC = 3, 200

_starters: dict[str, int] = {}  # for each driver, the process that started it


class Memory(Protocol):
    """It is freed with its last reference."""

    address: int
    size: int


@dataclass(frozen=True, eq=False)
class Launch:
    function: Any  # from `Device.load`
    grid: Sequence[int]
    block: Sequence[int]
    addresses: Sequence[int]
    sizes: Sequence[int]


class Queue(Protocol):
    """Does what it is given in order. The host's memory is free again when a call returns."""

    def upload(self, address: int, source: Array) -> None: ...

    def download(self, destination: Array, address: int) -> None: ...

    def copy(self, destination: int, source: int, size: int) -> None: ...

    def launch(self, launch: Launch) -> None: ...

    def timed(self, steps: Sequence[Sequence[Launch]]) -> list[float]:
        """Launches, and gives the seconds that the device spent on each step."""

    def recorded(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """The cheapest way to make the same launches again and again."""

    def finish(self) -> None: ...


class Device(Protocol):
    name: str
    number: int
    gpu: Gpu

    def allocate(self, size: int, purpose: str) -> Memory: ...

    def load(self, code: DeviceCode) -> list[Any]:
        """A function for each kernel."""

    def queue(self) -> Queue: ...


def import_extra(module: str, extra: str) -> Any:
    if extra == "cuda" and platform.system() == "Darwin":  # where that extra is empty
        raise Error("NVIDIA has no CUDA for macOS. Use the target 'llvm' or 'opencl'.")
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(f"The {extra!r} target", extra, str(error)) from None


def claim_driver(kind: str) -> None:
    """A driver's threads and locks do not survive a fork, so a child would wait for them."""
    if _starters.setdefault(kind, os.getpid()) != os.getpid():
        raise Error(
            f"{kind} does not survive a fork, and this process was forked from one that had opened "
            "a device. Start processes with multiprocessing's 'spawn', or fork before the first "
            "use of the device."
        )


def chosen_number(names: Sequence[str], choice: Choice, kind: str) -> int:
    """The first of the devices that `choice` stands for."""
    word = str(choice).strip().casefold()
    for number, name in enumerate(names):
        if word == str(number) if word.isdecimal() else word in name.casefold():
            return number
    listed = "; ".join(f"{number}: {name}" for number, name in enumerate(names))
    raise Error(f"There is no {kind} device {choice!r}. Choose by number or name from {listed}.")


def out_of_memory(purpose: str, size: int, device: str) -> Error:
    return Error(
        f"{purpose} would take {format_bytes(size)}, which {device} does not have free. "
        "Use smaller sizes, or end other programs that use the device."
    )


def compile_failure(name: str, source: str, log: str, suffix: str) -> Error:
    """A few lines about one kernel. All the rest goes to a file."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    first = [line for line in lines if "error" in line.lower()] or lines
    shown = "".join(f"\n  {line[:_LONGEST_DIAGNOSTIC]}" for line in first[:_SHOWN_DIAGNOSTICS])
    try:
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="tilewright-", suffix=suffix, delete=False
        ) as file:
            file.write(source + "".join(f"\n// {line}" for line in log.splitlines()) + "\n")
        place = f"Its source and the whole log are in {file.name}"
    except OSError as error:
        place = f"Its source could not be saved: {error.strerror}"
    return Error(f"The kernel {name} failed to compile:{shown}\n{place}")
