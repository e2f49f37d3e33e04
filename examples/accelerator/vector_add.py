"""Adds two vectors on VTA: two loads, one pass of the ALU, and a store."""

import numpy as np

from tilewright import te, vta

env = vta.get_env()
shape = (64, env.BATCH, env.BLOCK_OUT)  # the last two axes are one entry of a buffer
a, b = te.placeholder(shape, env.acc_dtype, "a"), te.placeholder(shape, env.acc_dtype, "b")
near_a, near_b = te.compute(shape, a, "near_a"), te.compute(shape, b, "near_b")
total = near_a + near_b
c = total.astype(env.out_dtype)

s = te.create_schedule(c.op)
for tensor, pragma in ((near_a, env.dma_copy), (near_b, env.dma_copy), (total, env.alu)):
    s[tensor].set_scope(env.acc_scope)
    s[tensor].pragma(tensor.op.axis[0], pragma)
s[c].pragma(c.op.axis[0], env.dma_copy)
print(vta.lower(s, [a, b, c]))

left, right = np.random.default_rng(0).integers(-128, 128, (2, *shape), np.int32)
vta.simulator.clear_stats()
te.build(s, [a, b, c], "vta")(left, right, result := np.empty(shape, np.int8))
np.testing.assert_array_equal(result, (left + right).astype(np.int8))
print(vta.simulator.stats())
