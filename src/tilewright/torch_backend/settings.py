"""The `options` of `torch.compile`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tilewright.errors import Error, did_you_mean


@dataclass(frozen=True)
class Settings:
    opt_level: int = 3
    precision: str | None = None
    constant_weights: bool = True


def read_settings(mode: str | None, options: Mapping[str, Any] | None) -> Settings:
    known, options = [field.name for field in fields(Settings)], options or {}
    if mode is not None:
        raise Error(f"mode={mode!r} is for torch's default back end. Leave it out.")
    for name in options:
        if name not in known:
            advice = did_you_mean(str(name), known) or f" Its options are {known}."
            raise Error(f"The back end has no option {name!r}.{advice}")
    if not isinstance(flag := options.get("constant_weights", True), bool):
        raise Error(f"constant_weights must be True or False, not {flag!r}.")
    return Settings(**options)
