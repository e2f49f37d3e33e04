"""Finds a device. A driver is imported only when it is asked for."""

from tilewright.errors import Error
from tilewright.locks import no_fork
from tilewright.runtime.devices.interface import Choice, Device


def open_device(kind: str, choice: Choice, wants_subgroups: bool = False) -> Device:
    with no_fork:
        if kind == "cuda":
            from tilewright.runtime.devices import cuda

            return cuda.open_device(0 if choice is None else choice)
        from tilewright.runtime.devices import opencl

        return opencl.open_device(choice, wants_subgroups)


def check_choice(choice: Choice, is_for_gpu: bool) -> None:
    if isinstance(choice, bool) or not isinstance(choice, int | str | None):
        raise Error(f"A device is a number or a part of its name, not {choice!r}.")
    if choice is not None and not is_for_gpu:
        raise Error(
            f"The device {choice!r} was chosen, but the model is for a CPU. Drop the device, or "
            "compile for the target 'cuda' or 'opencl'."
        )
