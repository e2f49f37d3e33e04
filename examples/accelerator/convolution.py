"""A padded 3x3 convolution on VTA. Two virtual threads hide each other's transfers."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright import te, vta


def convolution(env, side=14, blocks=16, tile=(8, 7), threads=2):
    """Channels count blocks. A tile has so many of the output's blocks and rows."""
    x = te.placeholder((blocks, side, side, env.BATCH, env.BLOCK_IN), env.inp_dtype, "x")
    w = te.placeholder((blocks, blocks, 3, 3, env.BLOCK_OUT, env.BLOCK_IN), env.wgt_dtype, "w")

    def padded(c, row, column, b, k):
        is_inside = te.all(row >= 1, row <= side, column >= 1, column <= side)
        return te.if_then_else(is_inside, x[c, row - 1, column - 1, b, k], 0)

    near_x = te.compute((blocks, side + 2, side + 2, *x.shape[3:]), padded, "near_x")
    near_w = te.compute(w.shape, w, "near_w")
    c, dy, dx, k = axes = [te.reduce_axis((0, size)) for size in (blocks, 3, 3, env.BLOCK_IN)]

    def total(o, row, column, b, j):
        pixel, weight = near_x[c, row + dy, column + dx, b, k], near_w[o, c, dy, dx, j, k]
        return te.sum(pixel.astype("int32") * weight.astype("int32"), axes)

    totals = te.compute(x.shape, total, "totals")
    scaled = te.compute(x.shape, lambda *i: totals[i] >> 12, "scaled")
    positive = te.compute(x.shape, lambda *i: te.max(scaled[i], 0), "positive")
    clipped = te.compute(x.shape, lambda *i: te.min(positive[i], 127), "clipped")
    y = clipped.astype(env.out_dtype)

    s = te.create_schedule(y.op)
    outputs, rows, inner, _ = s[y].tile(*y.op.axis[:2], *tile)
    thread, _ = s[y].split(outputs, nparts=threads)
    s[y].bind(thread, te.thread_axis("cthread"))
    s[y].pragma(inner, env.dma_copy)
    for tensor in (totals, scaled, positive, clipped):
        s[tensor].set_scope(env.acc_scope)
        s[tensor].compute_at(s[y], rows)
    for tensor in (scaled, positive, clipped):
        s[tensor].pragma(tensor.op.axis[0], env.alu)
    s[totals].reorder(c, dy, dx, *totals.op.axis, k)
    s[totals].tensorize(totals.op.axis[3], env.gemm)
    for tensor, scope in ((near_x, env.inp_scope), (near_w, env.wgt_scope)):
        s[tensor].set_scope(scope)
        s[tensor].compute_at(s[totals], c)
        s[tensor].pragma(tensor.op.axis[0], env.dma_copy)
    return s, [x, w, y]


def sample(tensors):
    """Random inputs, and the right result."""
    random = np.random.default_rng(0)
    x, w = (random.integers(-128, 128, tensor.shape, np.int8) for tensor in tensors[:2])
    windows = sliding_window_view(
        np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0), (0, 0)]), (3, 3), (1, 2)
    )
    sums = np.einsum("cyxbkuv,ocuvjk->oyxbj", windows.astype(float), w, optimize=True)
    return x, w, (sums.astype(int) >> 12).clip(0, 127).astype(np.int8)


if __name__ == "__main__":
    for threads in (1, 2):
        s, tensors = convolution(vta.get_env(), threads=threads)
        x, w, expected = sample(tensors)
        vta.simulator.clear_stats()
        te.build(s, tensors, "vta")(x, w, result := np.empty_like(expected))
        np.testing.assert_array_equal(result, expected)
        print(f"With {threads=}: {vta.simulator.stats()}")
