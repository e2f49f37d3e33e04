"""Recurrences with `te.scan`: a moving average, and a small recurrent network with two states."""

import numpy as np

from tilewright import te

steps, width = te.var("steps"), 24
random = np.random.default_rng(0)
signal = random.standard_normal((9, width), np.float32)

x = te.placeholder((steps, width), name="x")
average = te.placeholder((steps, width), name="average")
first = te.compute((1, width), lambda _, i: x[0, i], "first")
update = te.compute((steps, width), lambda t, i: 0.9 * average[t - 1, i] + 0.1 * x[t, i], "update")
averages = te.scan(first, update, average)

# Time runs in order, but the other axes can be scheduled.
s = te.create_schedule(averages.op)
s[update].vectorize(update.op.axis[1])
print(te.lower(s, [x, averages]))
te.build(s, [x, averages])(signal, result := np.empty_like(signal))
expected = signal.copy()
for t in range(1, len(signal)):
    expected[t] = 0.9 * expected[t - 1] + 0.1 * signal[t]
np.testing.assert_allclose(result, expected, atol=1e-6)

# A step may take several stages, and a scan may carry several states.
w = te.placeholder((width, width), name="w")
hidden, peak = te.placeholder((steps, width)), te.placeholder((steps, width))
k = te.reduce_axis((0, width), "k")
mixed = te.compute((steps, width), lambda t, i: te.sum(hidden[t - 1, k] * w[k, i], k), "mixed")
next_hidden = te.compute((steps, width), lambda t, i: te.tanh(mixed[t, i] + x[t, i]), "hidden")
next_peak = te.compute((steps, width), lambda t, i: te.max(peak[t - 1, i], next_hidden[t, i]))
zeros = te.compute((1, width), lambda *_: 0.0, "zeros")
states = te.scan([zeros, zeros], [next_hidden, next_peak], [hidden, peak])

s = te.create_schedule(states[0].op)
block, _ = s[next_hidden].split(next_hidden.op.axis[1], 8)
s[mixed].compute_at(s[next_hidden], block)
weights = random.standard_normal((width, width), np.float32) / 5
hiddens, peaks = np.empty((2, *signal.shape), np.float32)
te.build(s, [x, w, *states])(signal, weights, hiddens, peaks)
expected = np.zeros_like(signal)
for t in range(1, len(signal)):
    expected[t] = np.tanh(expected[t - 1] @ weights + signal[t])
np.testing.assert_allclose(hiddens, expected, atol=1e-5)
np.testing.assert_allclose(peaks, np.maximum.accumulate(expected), atol=1e-5)
