"""The comparison that the other tests rely on."""

import numpy as np
import pytest
from models import allowed_errors, assert_close, assert_outputs_match, floats, relative_error


def scaled(x, index, factor):
    x = x.copy()
    x[index] *= factor
    return x


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


ROWS, IMAGE = floats(12, 40), floats(2, 6, 5, 5)
# Each with the place of some small elements.
UNEVEN = {
    "one large element": (scaled(ROWS, (0, 0), 1e6), (0, 1)),
    "one of two": (np.float32([1e6, 1]), 1),
    "an exponential": (np.exp(5 * ROWS), abs(ROWS) < 0.1),
    "mostly masked": (np.where(np.tri(12, 40), ROWS, np.float32(-1e9)), (5, 2)),
    "mostly zero": (np.tril(scaled(ROWS, (0, 0), 1e6)), (5, 2)),
    "a large row": (scaled(ROWS, 3, 1e6), 4),
    "a large channel": (scaled(IMAGE, np.s_[:, 3], 1e6), np.s_[:, 4]),
    "a small row": (scaled(floats(3, 4, 20), (1, 2), 1e-6), (1, 2)),
    "a small column": (scaled(ROWS, np.s_[:, 3], 1e-6), np.s_[:, 3]),
    "a small channel": (scaled(IMAGE, np.s_[:, 3], 1e-6), np.s_[:, 3]),
    "small probabilities": (softmax(ROWS + 20 * np.eye(12, 40, dtype="float32")), (3, 7)),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_a_small_error_in_small_elements_is_caught(name):
    expected, place = UNEVEN[name]
    actual = scaled(expected, place, 1.01)
    assert abs(actual - expected).max() < 1e-5 * abs(expected).max()
    with pytest.raises(AssertionError, match="elements are off"):
        assert_close(actual, expected)
    assert_close(scaled(expected, place, 1 + 1e-6), expected)


def test_a_network_s_small_outputs_do_not_hide_behind_its_norm():
    expected, place = UNEVEN["a large row"]
    actual = scaled(expected, place, -1)
    assert relative_error(actual, expected) < 1e-4
    with pytest.raises(AssertionError, match="elements are off"):
        assert_outputs_match({"y": actual}, {"y": expected})


@pytest.mark.parametrize("scale", [0, 1e30])
@pytest.mark.parametrize("x", [ROWS, 1e-40 * ROWS, 0 * ROWS, *(x for x, _ in UNEVEN.values())])
def test_no_bound_exceeds_that_of_the_largest_element(x, scale):
    assert (allowed_errors(x, 1e-5, scale) <= 1e-5 * float(abs(x).max())).all()


@pytest.mark.parametrize("shape", [(300, 300), (20_000, 2), (2, 20_000), (5000, 8)])
def test_sums_may_cancel_and_come_in_any_order(shape):
    left, right = floats(shape[0], 99), floats(99, shape[1])
    exact = np.float32(left.astype("float64") @ right)
    assert_close(sum(np.outer(*pair) for pair in zip(left.T, right, strict=True)), exact)


def test_copies_of_a_sum_that_cancelled_are_no_small_row():
    column = scaled(floats(12, 1), 3, 1e-6)
    assert_close(np.tile(column + 1e-7, 40), np.tile(column, 40))


def test_a_row_that_cancels_needs_its_scale():
    expected = scaled(ROWS, 3, 1e-7)
    with pytest.raises(AssertionError, match=r"40 of 480 .* at \(3, 0\)"):
        assert_close(expected + 1e-7, expected)
    assert_close(expected + 1e-7, expected, scale=1)


def test_what_underflows_may_be_zero():
    expected = scaled(ROWS, 3, 1e-39)
    assert_close(scaled(expected, 3, 0), expected)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_infinities_and_nan_match_only_themselves(dtype):
    values = [np.array(value, dtype) for value in (np.inf, -np.inf, np.nan, 0, 1)]
    for expected in values:
        for actual in values:
            if actual is expected:
                assert_close(actual, expected)
            else:
                with pytest.raises(AssertionError):
                    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "tolerance"),
    [(np.int64([10**9 + 1]), np.int64([10**9]), 1e-5), (np.nextafter(ROWS, 9), ROWS, 0)],
)
def test_integers_and_a_tolerance_of_zero_are_exact(actual, expected, tolerance):
    with pytest.raises(AssertionError):
        assert_close(actual, expected, tolerance)
