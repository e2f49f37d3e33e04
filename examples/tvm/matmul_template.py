"""Leaves a matrix product's tile sizes to the tuner, and builds with the best that it finds.

tilewright tvm matmul_template.py [SIZE]
"""

import logging
import sys

import numpy as np
import tvm
from tvm import autotvm, te


@autotvm.template("example/matmul")
def matmul(N, L, M, dtype):
    A, B = te.placeholder((N, L), name="A", dtype=dtype), te.placeholder((L, M), dtype, "B")
    k = te.reduce_axis((0, L), name="k")
    C = te.compute((N, M), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    s = te.create_schedule(C.op)
    y, x = s[C].op.axis

    cfg = autotvm.get_config()
    cfg.define_split("tile_y", y, num_outputs=2)
    cfg.define_split("tile_x", x, num_outputs=2)
    yo, yi = cfg["tile_y"].apply(s, C, y)
    xo, xi = cfg["tile_x"].apply(s, C, x)
    s[C].reorder(yo, xo, s[C].op.reduce_axis[0], yi, xi)
    return s, [A, B, C]


N = L = M = int(sys.argv[1]) if len(sys.argv) > 1 else 512
task = autotvm.task.create("example/matmul", args=(N, L, M, "float32"), target="llvm")
print(task.config_space)

logging.getLogger("autotvm").setLevel(logging.DEBUG)
logging.getLogger("autotvm").addHandler(logging.StreamHandler(sys.stdout))
autotvm.tuner.RandomTuner(task).tune(
    n_trial=10,
    measure_option=autotvm.measure_option(builder="local", runner=autotvm.LocalRunner(number=5)),
    callbacks=[autotvm.callback.log_to_file("matmul.log")],
)

with autotvm.apply_history_best("matmul.log"), tvm.target.Target("llvm"):
    s, arg_bufs = matmul(N, L, M, "float32")
    func = tvm.build(s, arg_bufs)
print(tvm.lower(s, arg_bufs))

a, b = (np.random.uniform(size=shape).astype(np.float32) for shape in ((N, L), (L, M)))
c = tvm.nd.empty((N, M))
func(tvm.nd.array(a), tvm.nd.array(b), c)
tvm.testing.assert_allclose(a.dot(b), c.numpy(), rtol=1e-4)
print("The tuned kernel is right.")
