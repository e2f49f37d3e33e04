"""What an earlier release saved still runs. Never write these files again."""

from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.runtime import host

pytestmark = pytest.mark.skipif(
    (host.system(host.triple()), host.architecture(host.triple())) != ("linux", "x86_64"),
    reason="the files hold code for Linux on x86-64",
)


def test_format_1():
    """It has weights, open sizes, a checked index, a loop, and an output whose size is data."""
    module = tw.load(Path(__file__).with_name("format_1.tw"), threads=2)
    x = np.random.default_rng(0).integers(-9, 9, (50, 8)).astype(np.float32)
    picks = np.arange(-50, 50).repeat(7)
    product = x[picks] @ (np.arange(64).reshape(8, 8) % 5 - 2)
    outputs = module.run({"x": x, "picks": picks})
    np.testing.assert_array_equal(outputs["positive"], np.nonzero(product > 0))
    np.testing.assert_array_equal(outputs["doubled_thrice"], 8 * product)
    with pytest.raises(tw.Error, match=r"Gather0.*out of range"):
        module.run({"x": x, "picks": np.array([50])})
