"""Formulas with several results, and a reduction that keeps several totals."""

import numpy as np

from tilewright import te

rows, columns = te.var("rows"), te.var("columns")
x = te.placeholder((rows, columns), name="x")
values = np.random.default_rng(0).standard_normal((5, 37), np.float32)

# One stage computes both, so they are scheduled together.
rises, falls = te.compute(x.shape, lambda i, j: (te.max(x[i, j], 0), te.min(x[i, j], 0)), "parts")
sizes = te.compute(x.shape, lambda i, j: rises[i, j] - falls[i, j], "sizes")
s = te.create_schedule(sizes.op)
s[rises].compute_at(s[sizes], sizes.op.axis[0])
print(te.lower(s, [x, sizes]))
te.build(s, [x, sizes])(values, result := np.empty_like(values))
np.testing.assert_array_equal(result, abs(values))


def better(one, other):
    """Each is a value and its position. Of equal values the first wins, in whatever order."""
    wins = te.any(one[0] > other[0], te.all(one[0] == other[0], one[1] < other[1]))
    return [te.if_then_else(wins, *pair) for pair in zip(one, other, strict=True)]


argmax = te.comm_reducer(better, lambda *_: (-np.inf, 2**31 - 1), "argmax")
k = te.reduce_axis((0, columns), "k")
peak, place = te.compute((rows,), lambda i: argmax((x[i, k], k), axis=k), "best")
peaks, places = np.empty(5, np.float32), np.empty(5, np.int32)
te.build(te.create_schedule(peak.op), [x, peak, place])(values, peaks, places)
np.testing.assert_array_equal(peaks, values.max(1))
np.testing.assert_array_equal(places, values.argmax(1))
