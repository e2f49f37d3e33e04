"""VTA, an open accelerator for int8 networks, on a simulator. See docs/vta.md.

It is built from `tilewright.backend`, `te` and `tir` alone, as any other package could be.
"""

from tilewright.vta import simulator
from tilewright.vta.backend import lower
from tilewright.vta.environment import Environment, get_env

__all__ = ["Environment", "get_env", "lower", "simulator"]
