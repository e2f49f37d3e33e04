"""The float32 approximations against float64, over evenly spaced bit patterns."""

import math

import numpy as np
import pytest

from tilewright import te
from tilewright.loops import arithmetic
from tilewright.runtime import host

erf, erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))
EXACT = {"exp": np.exp, "tanh": np.tanh, "erf": erf, "gelu": lambda x: x * erfc(-x / 2**0.5) / 2}
# In units in the last place. GELU's is in those of max(|result|, 1), so absolute for small ones.
BOUNDS = {"exp": 1.3, "tanh": 1.4, "erf": 2.5, "gelu": 1.0}
TINY = np.finfo("float32").tiny
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["llvm", "llvm -mcpu=x86-64"], ids=["host", "without fused multiply-add"])
def target(request):
    if request.param != "llvm" and host.architecture(host.triple()) != "x86_64":
        pytest.skip("This CPU cannot run x86 code")
    return request.param


def compiled(name, target="llvm", dtype="float32"):
    x = te.placeholder((te.var(),), dtype)
    y = te.compute(x.shape, lambda i: arithmetic.real_function(name, x[i]))
    schedule = te.create_schedule(y)
    schedule[y].vectorize(y.op.axis[0])
    kernel = te.build(schedule, [x, y], target)

    def apply(values):
        result = np.empty_like(values)
        kernel(values, result)
        return result

    return apply


def worst_error(name, target, step):
    sizes = np.arange(0, 0x7F800000, step, dtype="uint32").view("float32")
    x = np.concatenate([sizes, -sizes])
    actual, exact = compiled(name, target)(x), EXACT[name](x.astype(float))
    rounded = exact.astype("float32")
    is_extreme = np.isinf(rounded) | ((name == "exp") & (exact < TINY))
    assert np.array_equal(actual[is_extreme], np.where(np.isinf(rounded), np.inf, 0)[is_extreme])
    unit = np.spacing(np.maximum(np.abs(rounded), 1 if name == "gelu" else 0))
    return (np.abs(actual - exact) / unit)[~is_extreme].max()


@pytest.mark.parametrize("step", [8191, pytest.param(251, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", EXACT)
def test_error_bound(name, target, step):
    assert worst_error(name, target, step) <= BOUNDS[name]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("exp", [np.nan, np.inf, 0, np.inf, 0, 1]),
        ("tanh", [np.nan, 1, -1, 1, -1, 0]),
        ("erf", [np.nan, 1, -1, 1, -1, 0]),
        ("gelu", [np.nan, np.inf, 0, 1e30, 0, 0]),
    ],
)
def test_limits(name, expected, target):
    actual = compiled(name, target)(np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 0], "float32"))
    slack = 1e-7 if name == "gelu" else 0
    np.testing.assert_allclose(actual, np.float32(expected), rtol=0, atol=slack)


@pytest.mark.parametrize("name", [*EXACT, "log", "sin", "cos"])
def test_float64_keeps_its_precision(name):
    x = np.linspace(0.01, 9, 37)
    exact = EXACT.get(name) or getattr(np, name)
    np.testing.assert_allclose(compiled(name, dtype="float64")(x), exact(x), rtol=1e-14)
