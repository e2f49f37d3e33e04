"""A copy of a loop's body for the iterations that meet no padding."""

import numpy as np
import pytest

from tilewright import te


@pytest.mark.parametrize("loop", [0, 1], ids=["tiles", "lanes"])
def test_borders_and_interior_agree(loop):
    n, k = te.var(), te.reduce_axis((0, 3))
    x = te.placeholder((n,), "float32")

    def tap(at):
        return te.if_then_else(te.all(at >= 0, at < n), x[at], 0)

    y = te.compute((n,), lambda i: te.sum(tap(i + k - 1), axis=k))
    schedule = te.create_schedule(y)
    loops = schedule[y].split(y.op.axis[0], 4)
    schedule[y].vectorize(loops[1])
    plain = str(te.lower(schedule, [x, y]))
    schedule[y].partition(loops[loop])
    assert str(te.lower(schedule, [x, y])).count("else") > plain.count("else")
    kernel = te.build(schedule, [x, y])
    for length in (1, 4, 5, 23):
        values, result = np.arange(1, length + 1, dtype="float32"), np.empty(length, "float32")
        kernel(values, result)
        np.testing.assert_array_equal(result, np.convolve(values, np.ones(3))[1:-1])
