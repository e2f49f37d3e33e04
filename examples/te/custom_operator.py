"""A hybrid script as an operator of an ONNX model."""

import numpy as np
from onnx import parser

import tilewright as tw
from tilewright import te
from tilewright.te.hybrid import output_tensor, parallel


@te.hybrid.script
def running_peak(x, decay):
    y = output_tensor(x.shape, x.dtype)
    for row in parallel(x.shape[0]):
        peak = 0.0
        for i in range(x.shape[1]):
            peak = max(x[row, i], peak * decay)
            y[row, i] = peak
    return y


@tw.custom_operator("example", "Peak")
def peak(x, *, decay=1.0):
    return running_peak(x, decay)


model = parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20, "example": 1]>
    envelope (float[channels, samples] sound) => (float[channels, samples] level) {
        size = Abs(sound)
        level = example.Peak<decay = 0.5>(size)
    }
""")
sound = np.random.default_rng(0).standard_normal((2, 100), np.float32)
level = tw.compile(model).run({"sound": sound})["level"]
# Given arrays, the script runs as plain Python.
np.testing.assert_array_equal(level, running_peak(abs(sound), 0.5))
print(level[0, :5])
