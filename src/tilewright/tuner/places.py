"""Where measurements run: on this machine, or on a fleet."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.files import PathLike
from tilewright.runtime.devices.interface import Choice
from tilewright.target import Machine, Target
from tilewright.tuner.bench import machine_here
from tilewright.tuner.lab import Devices, Workers
from tilewright.worker import Failed

_OPENING_SECONDS = 120


@dataclass(frozen=True)
class Place:
    scheduler: str | None = None
    key: str | None = None
    credentials: PathLike | None = None

    def __post_init__(self) -> None:
        if self.scheduler is None and (self.key is not None or self.credentials is not None):
            raise Error("A key and credentials are for a fleet. Give its scheduler's address too.")
        if self.scheduler is not None and not (isinstance(self.key, str) and self.key):
            raise Error("Give the key that the workers joined the scheduler with.")

    @contextmanager
    def opened(self) -> Iterator[Devices]:
        devices: Devices
        if self.scheduler is None or self.key is None:
            devices = Workers(1)
        else:
            from tilewright.tuner.fleet import Fleet  # local tuning needs no Dask

            devices = Fleet(self.scheduler, self.key, self.credentials)
        with closing(devices):
            yield devices


def machine_of(
    devices: Devices, target: str | Target, device: Choice, threads: int | None
) -> tuple[Machine, int]:
    """A bare target, and the number of threads, mean those of the device and not of the host."""
    try:
        return devices.call(_OPENING_SECONDS, machine_here, target, device, threads)
    except Failed as failed:
        raise Error(
            f"The device cannot be opened.\n{failed.failure}\n`tilewright doctor` checks it."
        ) from None
