"""Importing this package fills the registry."""

from tilewright.frontends.relay.converters import (  # noqa: F401
    detection,
    elementwise,
    foreign,
    images,
    indexing,
    layers,
    reductions,
    shapes,
    windows,
)
from tilewright.frontends.relay.registry import CONVERTERS

__all__ = ["CONVERTERS"]
