"""The float32 approximations against float64, over evenly spaced bit patterns."""

import math

import numpy as np
import pytest

from tilewright import te
from tilewright.loops import arithmetic
from tilewright.runtime import host

erf, erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))
EXACT = {"exp": np.exp, "tanh": np.tanh, "erf": erf, "gelu": lambda x: x * erfc(-x / 2**0.5) / 2}
EXACT |= {"sin": np.sin, "cos": np.cos, "atan": np.arctan, "log": np.log}
EXACT |= {"expm1": np.expm1, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
# In units in the last place. GELU's is in those of max(|result|, 1), so absolute for small ones.
BOUNDS = {"exp": 1.3, "tanh": 1.4, "erf": 2.5, "gelu": 1.0}
BOUNDS |= {"sin": 3.0, "cos": 3.0, "atan": 2.5, "log": 1.3, "expm1": 2.0, "sigmoid": 3.5}
TINY = np.finfo("float32").tiny
LEAST_RESULTS = {"exp": TINY, "sigmoid": 2**-127.5}  # smaller ones are 0
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["llvm", "llvm -mcpu=x86-64"], ids=["host", "without fused multiply-add"])
def target(request):
    if request.param != "llvm" and host.architecture(host.triple()) != "x86_64":
        pytest.skip("This CPU cannot run x86 code")
    return request.param


def compiled(name, target="llvm", dtype="float32", arity=1):
    length = te.var()
    xs = [te.placeholder((length,), dtype) for _ in range(arity)]
    y = te.compute((length,), lambda i: arithmetic.real_function(name, *(x[i] for x in xs)))
    schedule = te.create_schedule(y)
    schedule[y].vectorize(y.op.axis[0])
    kernel = te.build(schedule, [*xs, y], target)

    def apply(*values):
        result = np.empty_like(values[0])
        kernel(*values, result)
        return result

    return apply


def worst_error(name, target, step):
    sizes = np.arange(0, 0x7F800000, step, dtype="uint32").view("float32")
    x = np.concatenate([sizes, -sizes])
    actual, exact = compiled(name, target)(x), EXACT[name](x.astype(float))
    rounded = exact.astype("float32")
    is_flushed = exact < LEAST_RESULTS.get(name, -np.inf)
    is_extreme = ~np.isfinite(rounded) | is_flushed
    np.testing.assert_array_equal(actual[is_extreme], np.where(is_flushed, 0, rounded)[is_extreme])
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
        ("expm1", [np.nan, np.inf, -1, np.inf, -1, 0]),
        ("sigmoid", [np.nan, 1, 0, 1, 0, 0.5]),
        ("tanh", [np.nan, 1, -1, 1, -1, 0]),
        ("erf", [np.nan, 1, -1, 1, -1, 0]),
        ("gelu", [np.nan, np.inf, 0, 1e30, 0, 0]),
        ("sin", [np.nan, np.nan, np.nan, -0.79116344, 0.79116344, 0]),
        ("cos", [np.nan, np.nan, np.nan, -0.61160481, -0.61160481, 1]),
        ("atan", [np.nan, np.pi / 2, -np.pi / 2, np.pi / 2, -np.pi / 2, 0]),
        ("log", [np.nan, np.inf, np.nan, 69.077553, np.nan, -np.inf]),
    ],
)
def test_limits(name, expected, target):
    actual = compiled(name, target)(np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 0], "float32"))
    slack = 1e-7 if name == "gelu" else 0
    np.testing.assert_allclose(actual, np.float32(expected), rtol=0, atol=slack)


@pytest.mark.parametrize("name", EXACT)
def test_float64_keeps_its_precision(name):
    x = np.linspace(0.01, 9, 37)
    exact = EXACT[name]
    np.testing.assert_allclose(compiled(name, dtype="float64")(x), exact(x), rtol=1e-14)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_keep_their_bound_next_to_their_zeros(name, target):
    x = np.float32(np.arange(30000) * (np.pi / 2))
    exact = EXACT[name](x.astype(float))
    errors = abs(compiled(name, target)(x) - exact) / np.spacing(abs(exact).astype("float32"))
    assert errors.max() <= BOUNDS[name]


def test_powers(target):
    power, random = compiled("pow", target, arity=2), np.random.default_rng(0)
    x = np.float32(2 ** (random.uniform(-1, 1, 100_000) * random.choice([0.5, 120], 100_000)))
    y = np.float32(random.uniform(-125, 125, x.size) / np.log2(x))
    exact = x.astype(float) ** y
    assert (abs(power(x, y) - exact) / np.spacing(np.float32(exact))).max() <= 0.6
    edges = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2, -2, 2**-140, 200, -200])
    x, y = (np.ravel(grid) for grid in np.meshgrid(edges, edges))
    np.testing.assert_array_equal(power(x, y), np.float32(x.astype(float) ** y))
