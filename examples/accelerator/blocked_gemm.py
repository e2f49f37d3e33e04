"""A dense layer whose weights do not fit on VTA's chip, with its rescaling and ReLU on the ALU."""

import numpy as np

from tilewright import te, vta

env, blocks, tile = vta.get_env(), 64, 16
x = te.placeholder((blocks, env.BATCH, env.BLOCK_IN), env.inp_dtype, "x")
w = te.placeholder((blocks, blocks, env.BLOCK_OUT, env.BLOCK_IN), env.wgt_dtype, "w")
near_x, near_w = te.compute(x.shape, x, "near_x"), te.compute(w.shape, w, "near_w")
block, k = te.reduce_axis((0, blocks), "block"), te.reduce_axis((0, env.BLOCK_IN), "k")
totals = te.compute(
    (blocks, env.BATCH, env.BLOCK_OUT),
    lambda o, b, j: te.sum(
        near_x[block, b, k].astype("int32") * near_w[o, block, j, k].astype("int32"), [block, k]
    ),
    "totals",
)
# The ALU does one operation at a time. Each overwrites the last one's result.
scaled = te.compute(totals.shape, lambda *i: totals[i] >> 12, "scaled")
positive = te.compute(totals.shape, lambda *i: te.max(scaled[i], 0), "positive")
clipped = te.compute(totals.shape, lambda *i: te.min(positive[i], 127), "clipped")
y = clipped.astype(env.out_dtype)

s = te.create_schedule(y.op)
outputs, inner = s[y].split(y.op.axis[0], tile)
s[y].pragma(inner, env.dma_copy)
for tensor in (totals, scaled, positive, clipped):
    s[tensor].set_scope(env.acc_scope)
    s[tensor].compute_at(s[y], outputs)
for tensor in (scaled, positive, clipped):
    s[tensor].pragma(tensor.op.axis[0], env.alu)
inputs, block = s[totals].split(block, tile)
s[totals].reorder(inputs, block, *totals.op.axis, k)
s[totals].tensorize(totals.op.axis[1], env.gemm)
for tensor, scope in ((near_x, env.inp_scope), (near_w, env.wgt_scope)):
    s[tensor].set_scope(scope)
    s[tensor].compute_at(s[totals], inputs)
    s[tensor].pragma(tensor.op.axis[0], env.dma_copy)

random = np.random.default_rng(0)
vector, matrix = (random.integers(-128, 128, t.shape, np.int8) for t in (x, w))
vta.simulator.clear_stats()
te.build(s, [x, w, y], "vta")(vector, matrix, result := np.empty(y.shape, np.int8))
expected = np.einsum("cbk,ocjk->obj", vector, matrix, dtype=np.int32) >> 12
np.testing.assert_array_equal(result, expected.clip(0, 127))
print(vta.simulator.stats())
