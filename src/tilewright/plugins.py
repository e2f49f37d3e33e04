"""What users add to the compiler: operators, and back ends, which are found by entry point."""

import pkgutil
from functools import cache
from typing import Any

from tilewright.errors import Error
from tilewright.locks import no_fork

GROUP = "tilewright.backends"
# Spelled as entry points, but listed here, so that a usual start scans no package's metadata.
BUILT_IN = {
    "llvm": "tilewright.compiler.cpu:Llvm",
    "cuda": "tilewright.compiler.gpu:Cuda",
    "opencl": "tilewright.compiler.gpu:OpenCl",
}
_BASE = "tilewright.compiler.backend:Backend"
CUSTOM_OPERATORS: dict[str, Any] = {}  # each is a `CustomOperator`, under "domain.Type"


def installed() -> dict[str, str]:
    """Where each back end's class is."""
    with no_fork:
        from importlib import metadata  # slow to load, and rarely needed

        return {point.name: point.value for point in metadata.entry_points(group=GROUP)} | BUILT_IN


@cache
def backend_named(name: str) -> Any:
    """A `Backend`."""
    if (place := BUILT_IN.get(name) or installed().get(name)) is None:
        others = ", ".join(map(repr, sorted(installed().keys() - BUILT_IN.keys())))
        raise Error(
            f"Unknown target {name!r}. Use 'llvm' for CPUs, or 'cuda' or 'opencl' for GPUs"
            + (f". Installed packages add {others}." if others else ".")
        )
    try:
        with no_fork:
            kind, base = map(pkgutil.resolve_name, (place, _BASE))
    except (ImportError, AttributeError) as error:
        raise Error(
            f"The back end {name!r} does not load: {error}. Reinstall its package."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise Error(f"The back end {name!r} must be a subclass of tilewright.backend.Backend.")
    return kind(name)
