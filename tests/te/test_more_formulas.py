"""Scans, tuples, reducers, numbers as arguments, bits, whole tensors and 16-bit floats."""

import operator

import numpy as np
import pytest

import tilewright as tw
from tilewright import te

RANDOM = np.random.default_rng(0)


def results(schedule, inputs, outputs, arrays, shapes):
    filled = [np.full(shape, 77, y.dtype) for y, shape in zip(outputs, shapes, strict=True)]
    te.build(schedule, [*inputs, *outputs])(*arrays, *filled)
    return filled


def result(inputs, y, *arrays):
    return results(te.create_schedule(y), inputs, [y], arrays, [y.shape])[0]


def fibonacci(steps, read=lambda state, t, i: state[t - 1, i] + state[t - 2, i]):
    seeds, state = te.placeholder((2, 11), "int64"), te.placeholder((steps, 11), "int64")
    update = te.compute(state.shape, lambda t, i: read(state, t, i), "update")
    return seeds, state, update, te.scan(seeds, update, state)


@pytest.mark.parametrize("steps", [2, 9])
@pytest.mark.parametrize("is_open", [False, True])
def test_a_scan_reads_several_earlier_rows(steps, is_open):
    seeds, state, update, numbers = fibonacci(te.var() if is_open else steps)
    doubled = numbers * 2
    s = te.create_schedule(doubled)
    cache = s.cache_write(update, "local")
    block, lane = s[update].split(update.op.axis[1], 4)
    s[update].parallel(block)
    s[update].vectorize(lane)
    s[cache].compute_at(s[update], block)
    s[s.cache_read(state, "local", [cache])].compute_at(s[update], block)
    expected = list(RANDOM.integers(0, 9, (2, 11)))
    while len(expected) < steps:
        expected.append(expected[-1] + expected[-2])
    (found,) = results(s, [seeds], [doubled], [np.array(expected[:2])], [(steps, 11)])
    np.testing.assert_array_equal(found, 2 * np.array(expected))


def test_a_scan_needs_as_many_rows_as_its_init():
    seeds, *_, numbers = fibonacci(te.var())
    with pytest.raises(tw.Error, match="fewer rows than its init"):
        results(te.create_schedule(numbers), [seeds], [numbers], [np.ones((2, 11), int)], [(1, 11)])


def reading_its_update():
    seeds, _, update, numbers = fibonacci(5)
    both = numbers + update
    te.build(te.create_schedule(both), [seeds, both])


def inlining_its_update():
    seeds, _, update, numbers = fibonacci(5)
    (s := te.create_schedule(numbers))[update].compute_inline()
    te.build(s, [seeds, numbers])


A = te.placeholder((8,), name="A")
K = te.reduce_axis((0, 8))
MISTAKES = [
    (lambda: fibonacci(5, lambda state, t, i: state[t, i]), "only earlier rows"),
    (lambda: te.create_schedule(fibonacci(5, lambda s, t, i: s[t - 3, i])[-1]), "from -1 to 1"),
    (lambda: fibonacci(5, lambda state, t, i: state[t - 1, i] * 0.5), "do not fit"),
    (lambda: te.scan([A, A], [A + 1], [A]), "one init and one update"),
    (lambda: te.create_schedule(te.compute((8,), lambda i: A[i - 1])), "runs from -1 to 6"),
    (reading_its_update, "outside|Read the scan's result"),
    (inlining_its_update, "needs all of it"),
    (lambda: te.compute((8,), lambda i: (A[i], te.sum(A[K], K))), "whole body"),
    (lambda: te.compute((8,), lambda i: A + A[i]), "without its indices"),
    (lambda: A + te.placeholder((3,)), "do not broadcast"),
    (lambda: te.popcount(A[0]), "needs integers"),
]


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
def test_mistake(mistake, cause):
    with pytest.raises(tw.Error, match=cause):
        mistake()


def moments(one, other):
    """Count, mean and sum of squared deviations. Each needs the others' old values."""
    count, gap = one[0] + other[0], other[1] - one[1]
    share = other[0] / te.max(count, 1)
    return count, one[1] + gap * share, one[2] + other[2] + gap * gap * one[0] * share


def in_lanes(s, outputs, k):
    s[outputs[0]].reorder(k, *outputs[0].op.axis)
    s[outputs[0]].vectorize(outputs[0].op.axis[0])


def factored(s, outputs, k):
    parts = s.rfactor(outputs[1], s[outputs[0]].split(k, 8)[1])
    s[parts[2]].parallel(parts[0].op.axis[0])


def cached(s, outputs, k):
    caches = s.cache_write(list(outputs), "local")
    s[caches[1]].compute_at(s[outputs[2]], s[outputs[0]].split(outputs[0].op.axis[0], 4)[0])


@pytest.mark.parametrize("arrange", [lambda *_: None, in_lanes, factored, cached])
@pytest.mark.parametrize("shape", [(13, 29), (te.var(), te.var())])
def test_a_reducer_with_several_totals(arrange, shape):
    x, k = te.placeholder(shape), te.reduce_axis((0, shape[1]))
    reducer = te.comm_reducer(moments, lambda *types: [te.const(0, each) for each in types])
    outputs = te.compute(shape[:1], lambda i: reducer((1.0, x[i, k], 0.0), axis=k))
    arrange(s := te.create_schedule(outputs[0].op), outputs, k)
    values = RANDOM.standard_normal((13, 29), np.float32)
    found = results(s, [x], outputs, [values], [(13,)] * 3)
    np.testing.assert_allclose(found, [[29] * 13, values.mean(1), 29 * values.var(1)], atol=1e-5)


@pytest.mark.parametrize("placement", ["root", "inline", "inside"])
def test_the_members_of_a_tuple_are_read_at_different_places(placement):
    low, high = te.compute((8,), lambda i: (A[i] - 1, (A[i] * 4).astype("int32")))
    y = te.compute((6,), lambda i: low[i] + high[i + 2])
    s = te.create_schedule(y)
    if placement == "inline":
        s[high].compute_inline()
    elif placement == "inside":
        s[high].compute_at(s[y], y.op.axis[0])
    values = np.arange(8, dtype="float32")
    np.testing.assert_array_equal(results(s, [A], [y], [values], [(6,)])[0], 5 * values[:6] + 7)


def test_numbers_as_arguments():
    gain, shift, count = te.var("gain", "float32"), te.var("shift", "int8"), te.var("count")
    y = te.compute((8,), lambda i: te.if_then_else(i < count, A[i] * gain + shift, 0))
    kernel, values = te.build(te.create_schedule(y), [A, gain, shift, count, y]), np.ones(8, "f4")
    kernel(values, 2.5, -3, 2, found := np.empty(8, "f4"))
    assert found.tolist() == [-0.5, -0.5, *[0] * 6]
    with pytest.raises(tw.Error, match="count is a size, and cannot be -1"):
        kernel(values, 2.5, -3, -1, found)
    with pytest.raises(tw.Error, match="shift"):
        kernel(values, 2.5, 300, 2, found)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_bits(dtype):
    def mixed(a, b, i):
        return ((a & b) | (a ^ 5)) + (~a >> 3) + (a << (b & 3)) + (((i << 2) | 1) & 7) + (i >> 1)

    a, b = (te.placeholder((33,), dtype) for _ in range(2))
    left, right = RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, 33), dtype)
    y = te.compute((33,), lambda i: mixed(a[i], b[i], i) + te.popcount(a[i]))
    ones = np.bitwise_count(left.view(f"u{left.itemsize}")).astype(dtype)
    expected = mixed(left, right, np.arange(33, dtype=dtype)) + ones
    np.testing.assert_array_equal(result([a, b], y, left, right), expected)


def test_reinterpreting():
    y = te.compute(
        (8,), lambda i: te.reinterpret("float32", te.reinterpret("uint32", A[i]) ^ 2**31)
    )
    np.testing.assert_array_equal(result([A], y, values := np.arange(8, dtype="f4")), -values)


@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_arithmetic_on_whole_tensors(function):
    def formula(a, b):
        return -function(2, function(a, b)).astype("float64") + function(b, np.float32(3))

    column, values = te.placeholder((3, 1)), RANDOM.random(11, np.float32) + 1
    arrays = values[:8], values[8:, None]
    np.testing.assert_allclose(
        result([A, column], formula(A, column), *arrays), formula(*arrays), 1e-6
    )


HALF = te.placeholder((4, 4096), "float16")
DEPTH = te.reduce_axis((0, 4096))


@pytest.mark.parametrize(
    ("formula", "dtype"),
    [
        (lambda i: HALF[i, 0] * HALF[i, 1] + 2, "float16"),
        (lambda i: te.if_then_else(i > 0, te.exp(-HALF[i, 0]), 0.5), "float16"),
        (lambda i: te.max(HALF[i, DEPTH], DEPTH), "float16"),
        (lambda i: HALF[i, 0].astype("float32") * 2, "float32"),
        (lambda i: (HALF[i, 0] * 2).astype("float32"), "float32"),
        (lambda i: HALF[i, 0] * A[i], "float32"),
        (lambda i: HALF[i, 0] + HALF[i, 1].astype("bfloat16"), "float32"),
    ],
)
def test_the_type_of_a_formula_on_halves(formula, dtype):
    assert te.compute((4,), formula).dtype == dtype


@pytest.mark.parametrize("arrange", ["plain", "lanes", "cached"])
def test_halves_are_summed_in_float32(arrange):
    total = te.compute((4,), lambda i: te.sum(HALF[i, DEPTH] * 2, DEPTH))
    s = te.create_schedule(total)
    if arrange == "lanes":
        in_lanes(s, [total], DEPTH)
    elif arrange == "cached":
        s.cache_write(total, "local")
    (found,) = results(s, [HALF], [total], [np.ones((4, 4096), "f2")], [(4,)])
    assert found.dtype == "float16" and found.tolist() == [8192] * 4


@pytest.mark.parametrize("is_inlined", [False, True])
def test_each_tensor_of_halves_is_rounded_unless_the_caller_takes_float32(is_inlined):
    thirds = HALF / 3
    s = te.create_schedule(y := thirds - 0.25)
    if is_inlined:
        s[thirds].compute_inline()
    kernel, values = te.build(s, [HALF, y]), RANDOM.random((4, 4096)).astype("f2")
    for dtype in ("float16", "float32"):
        kernel(values, found := np.empty(values.shape, dtype))
        np.testing.assert_array_equal(found, values.astype(dtype) / 3 - 0.25)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "uint8"])
@pytest.mark.parametrize("name", ["sum", "max", "min"])
@pytest.mark.parametrize("is_factored", [False, True])
def test_a_reduction_takes_and_reads_only_the_terms_where_it_is_told(name, dtype, is_factored):
    a, k = te.placeholder((7, 9), dtype), te.reduce_axis((0, 13))
    y = te.compute((7,), lambda i: getattr(te, name)(a[i, k - i], k, where=te.all(i <= k, k < 9)))
    s, x = te.create_schedule(y), RANDOM.integers(1, 20, a.shape).astype(dtype)
    if is_factored:
        s.rfactor(y, s[y].split(k, 4)[1])
    (found,) = results(s, [a], [y], [x], [y.shape])
    assert y.dtype == dtype
    assert found.tolist() == [getattr(np, name)(x[i, : 9 - i]) for i in range(7)]


def test_a_reducer_of_tuples_takes_a_condition():
    a, k = te.placeholder((3, 11)), te.reduce_axis((0, 11))
    both = te.comm_reducer(lambda p, q: (p[0] + q[0], p[1] * q[1]), lambda *_: (0, 1))
    outputs = te.compute((3,), lambda i: both((k, a[i, k]), k, where=a[i, k] > 0))
    x = RANDOM.standard_normal(a.shape, np.float32)
    places, products = results(te.create_schedule(outputs), [a], outputs, [x], [(3,), (3,)])
    np.testing.assert_array_equal(places, (x > 0) @ np.arange(11))
    np.testing.assert_allclose(products, x.prod(1, where=x > 0), rtol=1e-6)


def test_indices_may_come_in_several_brackets():
    a, x = te.placeholder((2, 3, 5)), RANDOM.standard_normal((2, 3, 5), np.float32)
    y = te.compute((5, 3), lambda j, i: a[0][i][j] - a[1][i, j] * a[1, i][0])
    np.testing.assert_allclose(result([a], y, x), (x[0] - x[1] * x[1, :, :1]).T, atol=1e-6)


@pytest.mark.parametrize(
    "use",
    [
        te.exp,
        operator.neg,
        bool,
        list,
        lambda x: x,
        lambda x: 1 + x,
        lambda x: te.const(1) * x,
        lambda x: x < 0,
        lambda x: x == 0,
        lambda x: x != 0,
        lambda x: x[0][0],
    ],
)
def test_too_few_indices_are_no_element(use):
    a = te.placeholder((3, 3, 3, 3))
    with pytest.raises(tw.Error, match="takes 4 indices"):
        te.compute((3,), lambda i: use(a[i]))
