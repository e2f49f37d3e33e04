"""A reduction of your own, in SIMD lanes on a CPU or across the threads of a GPU.

python examples/te/reductions.py [llvm | opencl | cuda]
"""

import sys

import numpy as np

from tilewright import te

LANES = 16


def main(target="llvm"):
    x = te.placeholder((te.var("rows"), te.var("columns")), name="x")
    hypotenuse = te.comm_reducer(lambda a, b: te.sqrt(a * a + b * b), lambda dtype: 0, "hypotenuse")
    k = te.reduce_axis((0, x.shape[1]), "k")
    lengths = te.compute(x.shape[:1], lambda i: hypotenuse(x[i, k], axis=k), "lengths")

    # Each lane, or each thread, first reduces its own share of a row.
    s = te.create_schedule(lengths.op)
    shares = s.rfactor(lengths, s[lengths].split(k, LANES)[1], factor_axis=1)
    (row,), (lane,) = s[lengths].op.axis, s[lengths].op.reduce_axis
    if target == "llvm":
        s[lengths].parallel(row)
        s[shares].compute_at(s[lengths], row)
        s[shares].reorder(*shares.op.reduce_axis, shares.op.axis[1])
        s[shares].vectorize(shares.op.axis[1])
    else:
        block, row = s[lengths].split(row, 4)
        s[lengths].bind(block, te.thread_axis("blockIdx.x"))
        s[lengths].bind(row, te.thread_axis("threadIdx.y"))
        s[lengths].bind(lane, thread := te.thread_axis("threadIdx.x"))
        s[lengths].set_store_predicate(thread.var.equal(0))
        s[shares].compute_at(s[lengths], lane)
    print(te.lower(s, [x, lengths]))

    values = np.random.default_rng(0).standard_normal((13, 101), np.float32)
    te.build(s, [x, lengths], target)(values, result := np.empty(13, np.float32))
    np.testing.assert_allclose(result, np.linalg.norm(values, axis=1), rtol=1e-5)


if __name__ == "__main__":
    main(*sys.argv[1:])
