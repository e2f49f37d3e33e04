"""A vector times a matrix on VTA's GEMM unit, one block of the depth at a time."""

import numpy as np

from tilewright import te, vta

env, blocks = vta.get_env(), 16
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
y = totals.astype(env.out_dtype)

s = te.create_schedule(y.op)
s[totals].set_scope(env.acc_scope)
s[totals].reorder(block, *totals.op.axis, k)
s[totals].tensorize(totals.op.axis[1], env.gemm)
for tensor, scope in ((near_x, env.inp_scope), (near_w, env.wgt_scope)):
    s[tensor].set_scope(scope)
    s[tensor].compute_at(s[totals], block)
    s[tensor].pragma(tensor.op.axis[0], env.dma_copy)
s[y].pragma(y.op.axis[0], env.dma_copy)

random = np.random.default_rng(0)
vector, matrix = (random.integers(-128, 128, t.shape, np.int8) for t in (x, w))
vta.simulator.clear_stats()
te.build(s, [x, w, y], "vta")(vector, matrix, result := np.empty(y.shape, np.int8))
expected = np.einsum("cbk,ocjk->obj", vector, matrix, dtype=np.int32)
np.testing.assert_array_equal(result, expected.astype(np.int8))
print(vta.simulator.stats())
