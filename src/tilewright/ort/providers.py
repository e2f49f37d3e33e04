"""Execution providers. As in ONNX Runtime's package for CPUs, any other gets a warning."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.ort.errors import WrongValue

CPU = "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions = Sequence[Mapping[Any, Any]] | None


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def check_providers(providers: Providers, options: ProviderOptions) -> None:
    if providers is None:
        return
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise WrongValue(f"providers must be a list, such as [{CPU!r}], not {providers!r}.")
    if options is not None and not (
        isinstance(options, Sequence)
        and len(options) == len(providers)
        and all(isinstance(entry, Mapping) for entry in options)
    ):
        raise WrongValue("provider_options must be a list with one dict for each provider.")
    if others := [name for name in map(_name, providers) if name != CPU]:
        message = f"Tilewright has no {' or '.join(others)}, so the model runs on the CPU."
        warnings.warn(message, stacklevel=3)


def _name(provider: Any) -> str:
    match provider:
        case str(name) | (str(name), Mapping()):
            return name
    raise WrongValue(f"A provider is a name, or a name and a dict, not {provider!r}.")
