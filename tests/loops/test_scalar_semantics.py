"""Scalar code, vector code and the constant folder give NumPy's answers on awkward values."""

import math
import operator

import numpy as np
import pytest

from tilewright import dtypes, te
from tilewright.loops import arithmetic
from tilewright.tensors.evaluate import evaluate

COMPUTED = [dtype for dtype in dtypes.ORDINARY if dtype not in dtypes.HALVES]
NUMBERS = COMPUTED[1:]
INTEGERS = dtypes.SIGNED + dtypes.UNSIGNED
ways = pytest.mark.parametrize("way", ["scalar", "vector", "folded"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True, True])
    if dtypes.is_float(dtype):
        sizes = [0, 0.1, 0.5, 1, 2.5, 7, 127.5, 255.9, 256, 2**31, 2**32, 2**63, 2**64, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    least, greatest = dtypes.value_range(dtype)
    values = [least, least + 1, -7, -2, -1, 0, 1, 2, 3, 7, greatest // 2 + 1, greatest]
    return np.array([value for value in values if value >= least], dtype)


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype))]


def check(way, cases, *arrays):
    """`cases` maps a name to a formula of elements and its expected result."""
    inputs = [te.placeholder(array.shape, array.dtype) for array in arrays]

    def tensor(formula):
        return te.compute(arrays[0].shape, lambda i: formula(*(x[i] for x in inputs)))

    outputs = [tensor(formula) for formula, _ in cases.values()]
    if way == "folded":
        results = [evaluate(y, dict(zip(inputs, arrays, strict=True))) for y in outputs]
    else:
        schedule = te.create_schedule(outputs)
        for y in outputs if way == "vector" else ():
            schedule[y].vectorize(schedule[y].split(y.op.axis[0], 8)[1])
        results = [np.empty(y.shape, y.dtype) for y in outputs]
        te.build(schedule, inputs + outputs)(*arrays, *results)
    for (name, (_, expected)), actual in zip(cases.items(), results, strict=True):
        np.testing.assert_array_equal(actual, expected, err_msg=name, strict=True)


@ways
@pytest.mark.parametrize("dtype", NUMBERS)
def test_arithmetic_and_comparisons(way, dtype):
    a, b = pairs(dtype)
    names = ["add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
    names += ["truediv"] if dtypes.is_float(dtype) else []
    cases = {name: (getattr(operator, name), getattr(operator, name)(a, b)) for name in names}
    cases |= {
        "min": (te.min, np.minimum(a, b)),
        "max": (te.max, np.maximum(a, b)),
        "clip": (lambda x, _: te.min(te.max(x, 1), 5), np.clip(a, 1, 5)),
        "constant first": (lambda x, _: te.max(1, x), np.maximum(a, 1)),
        "negate": (lambda x, _: -x, -a),
        "abs": (lambda x, _: te.abs(x), np.abs(a)),
        "by a constant": (lambda x, _: x // 3 + x % 4, a // 3 + a % 4),
        "by zero": (lambda x, _: x // 0, a // 0),
        "select": (lambda x, y: te.if_then_else(x, y, 3), np.where(a, b, 3)),
        "remainder": (arithmetic.remainder, np.fmod(a, b)),
    }
    check(way, cases, a, b)


@ways
@pytest.mark.parametrize("dtype", INTEGERS)
def test_truncating_division_never_traps(way, dtype):
    a, b = pairs(dtype)
    exact = [
        abs(x) // abs(y) * (1 if x * y > 0 else -1) % 2**64 if y else 0
        for x, y in zip(a.tolist(), b.tolist(), strict=True)
    ]
    check(way, {"divide": (arithmetic.divide, np.array(exact, "uint64").astype(dtype))}, a, b)


def saturated(array, dtype):
    least, greatest = dtypes.value_range(dtype)
    values = [0 if math.isnan(x) else int(min(max(x, least), greatest)) for x in array.tolist()]
    return np.array(values, dtype)


@ways
@pytest.mark.parametrize("source", COMPUTED)
def test_casts(way, source):
    a = awkward(source)
    cases = {
        dtype: (
            lambda x, dtype=dtype: x.astype(dtype),
            saturated(a, dtype) if a.dtype.kind == "f" and dtype in INTEGERS else a.astype(dtype),
        )
        for dtype in COMPUTED
    }
    check(way, cases, a)


@ways
def test_bools(way):
    a, b = pairs("bool")
    cases = {
        "all": (te.all, a & b),
        "any": (te.any, a | b),
        "not": (lambda x, _: arithmetic.logical_not(x), ~a),
        "min": (te.min, a & b),
        "max": (te.max, a | b),
        "less": (operator.lt, a < b),
        "equal": (operator.eq, a == b),
        "abs": (lambda x, _: te.abs(x), a),
        "count": (operator.add, a.astype("int32") + b),
        "select": (lambda x, y: te.if_then_else(x, y, True), ~a | b),
    }
    check(way, cases, a, b)


@ways
@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_exactly_rounded_functions(way, dtype):
    a = awkward(dtype)
    cases = {name: (getattr(te, name), getattr(np, name)(a)) for name in ("sqrt", "floor", "ceil")}
    cases["round"] = (lambda x: arithmetic.real_function("round", x), np.rint(a))
    check(way, cases, a)


@ways
def test_mixed_types_widen(way):
    a, b = awkward("int8")[:7], awkward("uint8")[-7:]
    cases = {
        "add": (operator.add, a + b),
        "less": (operator.lt, a < b),
        "float": (lambda x, _: x * 0.5, a * np.float32(0.5)),
    }
    check(way, cases, a, b)


@ways
def test_numpy_scalars_are_constants(way):
    a = awkward("float64")
    cases = {
        "equal": (lambda x: x == np.int64(7), a == 7),
        "unequal": (lambda x: x != np.float32(0.5), a != 0.5),
        "scale": (lambda x: np.float64(0.1) * x, a * 0.1),
    }
    check(way, cases, a)
