"""`tvm.testing`."""

from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.tvm.nd import device

__all__ = ["assert_allclose", "device_enabled"]


def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    """Unlike NumPy's, it does not broadcast."""
    np.testing.assert_equal(np.shape(actual), np.shape(desired), "The shapes differ.")
    np.testing.assert_allclose(np.asarray(actual), np.asarray(desired), rtol=rtol, atol=atol)


def device_enabled(target: Any) -> bool:
    try:
        return device(target).exist
    except Error:
        return False
