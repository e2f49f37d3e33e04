import pytest
from models import steps
from tiny_types import POWERS, TYPES, assert_identical, every_cast

import tilewright as tw

QUICK = ("int4", "float8_e5m2", POWERS)


@pytest.mark.parametrize(
    "dtype", [pytest.param(t, marks=() if t in QUICK else pytest.mark.full) for t in TYPES]
)
def test_every_code_and_every_tie(gpu, dtype):
    model, feed, expected = every_cast(dtype, ["float32"])
    module = tw.compile(model, **gpu)
    assert_identical(module.run(feed), expected)
    assert all(step.place != "cpu" for step in steps(module))
