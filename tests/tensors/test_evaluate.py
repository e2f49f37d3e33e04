"""The constant folder against NumPy."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import dtypes, te
from tilewright.tensors import evaluate as folder
from tilewright.tensors.evaluate import evaluate
from tilewright.tensors.tensor import format_tensors, operation_count, reduce

X = np.arange(35, dtype="float32").reshape(5, 7) - 9
x = te.placeholder(X.shape, name="x")
k, late = te.reduce_axis((0, 7), "k"), te.reduce_axis((2, 5), "late")

CASES = {
    "transpose": (lambda j, i: x[i, j], X.T),
    "reverse": (lambda i, j: x[4 - i, 6 - 2 * j], X[::-1, ::-2]),
    "diagonal": (lambda i: x[i, i], X.diagonal()),
    "broadcast": (lambda i, j: x[2, j], np.tile(X[2], (3, 1))),
    "reshape": (lambda f: x[f // 7, f % 7], X.ravel()),
    "element": (lambda: x[1, 2], X[1, 2]),
    "nothing": (lambda i, j: x[i, j] + 1, X[:0]),
    "pad": (lambda i: te.if_then_else(te.all(i > 1, i < 9), x[0, i - 2], 0), np.pad(X[0], 2)),
    "guarded gather": (
        lambda i: te.if_then_else(x[1, i] >= 0, x[0, x[1, i].astype("int32")], 0),
        np.concatenate([X[0, :2] * 0, X[0, :5]]),
    ),
    "product": (lambda i, j: te.sum(x[i, k] * x[j, k], k), X @ X.T),
    "scaled sum": (lambda i, j: te.sum(x[i, k] * 2, k), np.tile(2 * X.sum(1)[:, None], 3)),
    "repeated term": (lambda i: te.sum(x[i, 0] * x[i, 1], k), 7 * X[:, 0] * X[:, 1]),
    "late start": (lambda i: te.max(x[i, late], axis=late), X[:, 2:5].max(1)),
    "two axes": (lambda: te.sum(x[late, k], [late, k]), X[2:].sum()),
    "empty sum": (lambda i: te.sum(x[i, 0], te.reduce_axis((0, 0))), X[:, 0] * 0),
}


@pytest.mark.parametrize("slab", [3, 1 << 20])
@pytest.mark.parametrize("name", CASES)
def test_formula(name, slab, monkeypatch):
    monkeypatch.setattr(folder, "_SLAB", slab)
    formula, expected = CASES[name]
    y = te.compute(expected.shape, formula)
    np.testing.assert_array_equal(evaluate(y, {x: X}), expected, strict=True)
    out = np.empty_like(expected)
    evaluate(y, {x: X}, out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", dtypes.ORDINARY)
def test_reductions_fold_and_compile_alike(dtype):
    values = (np.arange(21).reshape(3, 7) % 9 + 2).astype(dtypes.to_numpy(dtype))
    values[1, 3] = np.nan if dtypes.is_float(dtype) else 0
    a = te.placeholder(values.shape, dtype)
    kinds = ["sum", "prod", "min", "max"]
    outputs = [te.compute((3,), lambda i, kind=kind: reduce(kind, a[i, k], k)) for kind in kinds]
    results = [np.empty(3, y.dtype) for y in outputs]
    te.build(te.create_schedule(outputs), [a, *outputs])(values, *results)
    for kind, y, result in zip(kinds, outputs, results, strict=True):
        wide = values.astype("float32") if dtype in dtypes.HALVES else values
        expected = getattr(wide, kind)(1).astype(y.dtype)
        np.testing.assert_array_equal(result, expected, kind)
        np.testing.assert_array_equal(evaluate(y, {a: values}), expected, kind)


def test_a_transpose_takes_no_memory():
    assert np.shares_memory(evaluate(te.compute((7, 5), lambda j, i: x[i, j]), {x: X}), X)


def test_an_index_out_of_range_is_refused():
    y = te.compute((7,), lambda i: x[0, x[1, i].astype("int32")])
    with pytest.raises(tw.Error, match="out of range"):
        evaluate(y, {x: X})


def test_text_and_operation_count():
    y = te.compute((5, 5), lambda i, j: te.sum(x[i, k] * x[j, k], k), "y")
    assert format_tensors([y]).endswith("y[i, j] = sum(x[i, k] * x[j, k] for k in range(7))")
    assert operation_count(y, [x]) == 2 * 5 * 5 * 7
