"""A mistake in a formula or a call gives an error that names it."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import te

A, k = te.placeholder((8,), name="A"), te.reduce_axis((0, 8), "k")
SMALL = te.placeholder((8,), "int8")


def over_eight(formula):
    return lambda: te.compute((8,), formula)


MISTAKES = [
    (over_eight(lambda i: A[i + 1]), "runs from 1 to 8"),
    (over_eight(lambda i: A[-1]), "outside A"),
    (over_eight(lambda i: te.sum(A[(r := te.reduce_axis((5, 9)))], r)), "runs from 5 to 8"),
    (over_eight(lambda i: A[i, i]), "takes 1 indices"),
    (over_eight(lambda i: A[i / 2]), "Use `//`"),
    (over_eight(lambda i: A[A[i]]), "is a float"),
    (over_eight(lambda i: A[1:]), "got slice"),
    (over_eight(lambda i: A[k]), "not one of its own"),
    (over_eight(lambda i, j: A[i]), "takes 2 indices"),
    (over_eight(lambda i: A), "got Tensor"),
    (over_eight(lambda i: None), "got NoneType"),
    (over_eight(lambda i: A[i] if A[i] > 0 else 0), "if_then_else"),
    (over_eight(lambda i: A[i] if i == 0 else 0), "if_then_else"),
    (over_eight(lambda i: te.sum(A[k], k) / 8), "whole body"),
    (over_eight(lambda i: A[i] / te.sum(A[k], k)), "whole body"),
    (over_eight(lambda i: 1 / te.sum(A[k], k)), "whole body"),
    (over_eight(lambda i: -te.sum(A[k], k)), "whole body"),
    (over_eight(lambda i: te.exp(te.sum(A[k], k))), "whole body"),
    (over_eight(lambda i: te.sum(A[i], i)), "te.reduce_axis"),
    (over_eight(lambda i: te.sum(A[i], 0)), "te.reduce_axis"),
    (over_eight(lambda i: te.sum(A[k], [k, k])), "twice"),
    (over_eight(lambda i: te.max(A[i])), "one value and axis="),
    (over_eight(lambda i: te.exp(SMALL[i])), "needs floats"),
    (over_eight(lambda i: SMALL[i] + 300), "does not fit in int8"),
    (over_eight(lambda i: A[i] & 3), "needs integers"),
    (over_eight(lambda i: A[i].astype("complex64")), "complex64 is not supported"),
    (over_eight(3), "function"),
    (lambda: list(A), "index"),
    (lambda: te.placeholder((-1,)), "negative"),
    (lambda: te.placeholder((2**40, 2**30)), "too large"),
    (lambda: te.placeholder((2.5,)), "whole number"),
    (lambda: te.placeholder((k,)), "cannot be an extent"),
    (lambda: te.placeholder((2,), "A"), "not supported"),
    (lambda: te.reduce_axis(8), "a start and a stop"),
    (lambda: te.reduce_axis((te.var(), 8)), "start at a constant"),
    (lambda: te.create_schedule(A.op), "results of te.compute"),
    (lambda: te.create_schedule(["A"]), "Expected a tensor"),
    (lambda: te.create_schedule(None), "Expected a tensor"),
    (lambda: te.build(A, [A]), "create_schedule"),
    (lambda: te.lower(A.op, [A]), "create_schedule"),
]


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
def test_mistake(mistake, cause):
    with pytest.raises(tw.Error, match=cause):
        mistake()


def floats(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def build(inputs, output, vectorize=False):
    schedule = te.create_schedule(output)
    if vectorize:
        schedule[output].vectorize(schedule[output].split(output.op.axis[0], 4, tail="mask")[1])
    return te.build(schedule, [*inputs, output])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ([floats(8)], "takes 2 arrays"),
        ([floats(7), floats(8)], "must have shape"),
        ([floats(8), floats(8, 1)], "must have shape"),
        ([np.zeros(8), floats(8)], "must be float32"),
        ([floats(8), np.zeros(8, "int32")], "must be float32"),
        ([floats(8), [0.0] * 8], "writable"),
        ([floats(8), np.broadcast_to(floats(1), 8)], "writable"),
    ],
)
def test_wrong_arrays(arrays, cause):
    with pytest.raises(tw.Error, match=cause):
        build([A], te.compute((8,), lambda i: A[i]))(*arrays)


def test_outputs_that_overlap():
    outputs = [te.compute((8,), lambda i: A[i] + 1), te.compute((8,), lambda i: A[i] + 2)]
    kernel, memory = te.build(te.create_schedule(outputs), [A, *outputs]), floats(16)
    with pytest.raises(tw.Error, match="overlap"):
        kernel(floats(8), memory[:8], memory[4:12])
    kernel(floats(8), memory[::2], memory[1::2])
    np.testing.assert_array_equal(memory.reshape(8, 2), floats(8, 1) + np.array([1, 2]))


def test_run_time_sizes_are_checked_against_the_reads():
    x = te.placeholder((te.var("n"),), name="x")
    kernel = build([x], te.compute((te.var("m"),), lambda i: x[2 * i]))
    kernel(floats(5), y := floats(3))
    assert y.tolist() == [0, 2, 4]
    kernel(floats(0), floats(0))
    with pytest.raises(tw.Error, match="outside x"):
        kernel(floats(4), floats(3))


@pytest.mark.parametrize("vectorize", [False, True])
def test_indices_from_data_are_checked(vectorize):
    x, picks = te.placeholder((te.var("n"),)), te.placeholder((3,), "int64")
    kernel, y = build([x, picks], te.compute((3,), lambda i: x[picks[i]]), vectorize), floats(3)
    for wrong in (-1, 8, 2**62):
        with pytest.raises(tw.Error, match="out of range"):
            kernel(floats(8), np.array([0, wrong, 0]), y)
    with pytest.raises(tw.Error, match="empty"):
        kernel(floats(0), np.zeros(3, "int64"), y)
    kernel(floats(8), np.array([7, 0, 3]), y)
    assert y.tolist() == [7, 0, 3]


@pytest.mark.parametrize("vectorize", [False, True])
def test_only_reads_that_happen_can_fail(vectorize):
    x = te.placeholder((te.var("n"),))
    kernel = build([x], te.compute((te.var("m"),), lambda i: x[i * i]), vectorize)
    kernel(floats(17), y := floats(5))
    assert y.tolist() == [0, 1, 4, 9, 16]
    with pytest.raises(tw.Error, match="out of range"):
        kernel(floats(16), y)


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_condition_that_does_not_protect_its_read(vectorize):
    y = te.compute((8,), lambda i: te.if_then_else(i > 0, A[i * 10**9], 0))
    with pytest.raises(tw.Error, match="out of range"):
        build([A], y, vectorize)(floats(8), floats(8))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, n, i: te.if_then_else(te.all(i >= 1, i <= n), x[i - 1], 0),
        lambda x, n, i: te.if_then_else(te.any(i < 1, i > n), 0, x[i - 1]),
        lambda x, n, i: te.if_then_else(i == 0, 0, te.if_then_else(i == n + 1, 0, x[i - 1])),
    ],
)
@pytest.mark.parametrize("size", [8, te.var()])
def test_padding_needs_no_check_for_each_element(formula, size):
    x = te.placeholder((size,))
    y = te.compute((size + 2,), lambda i: formula(x, size, i))
    assert "checked" not in te.lower(te.create_schedule(y), [x, y])
    build([x], y, vectorize=True)(floats(8) + 1, result := floats(10))
    np.testing.assert_array_equal(result, np.pad(floats(8) + 1, 1))


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_nested_condition_reads_only_where_the_outer_one_holds(vectorize):
    picks = te.placeholder((5,), "int64")

    def formula(i):
        inner = te.if_then_else(A[picks[i]] > 2, A[picks[i] - 3], -2)
        return te.if_then_else(picks[i] < 8, inner, -1)

    kernel = build([A, picks], te.compute((5,), formula), vectorize)
    kernel(floats(8), np.array([7, 2**40, 1, 3, 8]), y := floats(5))
    assert y.tolist() == [4, -1, -2, 0, -1]


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_failed_read_of_an_empty_array_touches_no_memory(vectorize):
    x = te.placeholder((te.var(), 10**9))
    y = te.compute((4,), lambda i: te.if_then_else(i > 0, x[i, 10**9 - 1], 0))
    with pytest.raises(tw.Error, match="out of range"):
        build([x], y, vectorize)(np.empty((0, 10**9), "float32"), floats(4))


def test_an_extent_that_comes_out_negative():
    x = te.placeholder((n := te.var("n"),))
    r = te.reduce_axis((0, n - 3))
    kernel = build([x], te.compute((1,), lambda _: te.sum(x[r], r)))
    with pytest.raises(tw.Error, match="n - 3 in compute is negative"):
        kernel(floats(1), floats(1))
