"""Takes a matrix product from three plain loops to near the machine's peak. See docs/te.md.

Usage: python examples/matmul.py [SIZE [COLUMNS]]
"""

import sys

import numpy as np

from tilewright import te

SIZE = int(sys.argv[1]) if len(sys.argv) > 1 else 1024
# A register tile. It takes 24 of the 32 registers of AVX-512; for AVX2 or NEON, choose 16 columns.
ROWS, COLUMNS = 6, int(sys.argv[2]) if len(sys.argv) > 2 else 64

A = te.placeholder((SIZE, SIZE), name="A")
B = te.placeholder((SIZE, SIZE), name="B")
k = te.reduce_axis((0, SIZE), name="k")


def product():
    return te.compute((SIZE, SIZE), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")


def plain():
    C = product()
    return te.create_schedule(C.op), C


def vectorised():
    """Walk along B's rows, a vector at a time."""
    s, C = plain()
    i, j = C.op.axis
    s[C].reorder(i, k, j)
    s[C].vectorize(j)
    return s, C


def tile_in_registers(s, C):
    """Keep a tile of sums in registers, so that each load feeds several multiply-adds."""
    tile = s.cache_write(C, "local")
    i_outer, j_outer, i_inner, j_inner = s[C].tile(*C.op.axis, ROWS, COLUMNS)
    s[C].reorder(j_outer, i_outer)
    s[C].unroll(i_inner)
    s[C].vectorize(j_inner)
    s[tile].compute_at(s[C], i_outer)
    i, j = tile.op.axis
    s[tile].reorder(k, i, j)
    s[tile].unroll(i)
    s[tile].vectorize(j)
    return tile, j_outer


def tiled():
    s, C = plain()
    tile_in_registers(s, C)
    return s, C


def packed(is_parallel=False):
    """Copy each panel of B into contiguous memory, where it stays in cache for all of A's rows."""
    s, C = plain()
    tile, j_outer = tile_in_registers(s, C)
    panel = s.cache_read(B, "local", [tile])
    s[panel].compute_at(s[C], j_outer)
    s[panel].vectorize(panel.op.axis[1])
    if is_parallel:
        s[C].parallel(j_outer)
    return s, C


def threaded():
    return packed(is_parallel=True)


def peak(threads):
    """The same tile, on operands that never leave the level 1 cache."""
    steps, tasks = 100_000, 4 * threads
    a, b, r = te.placeholder((ROWS,)), te.placeholder((COLUMNS,)), te.reduce_axis((0, steps))
    sums = te.compute((tasks, ROWS, COLUMNS), lambda _, i, j: te.sum(a[i] * b[j], axis=r))
    s = te.create_schedule(sums.op)
    task, i, j = sums.op.axis
    s[sums].reorder(task, r, i, j)
    s[sums].parallel(task)
    s[sums].unroll(i)
    s[sums].vectorize(j)
    arrays = [np.ones(tensor.shape, np.float32) for tensor in (a, b, sums)]
    timer = te.build(s, [a, b, sums], threads=threads).time_evaluator(number=1, repeat=200)
    return 2 * tasks * steps * ROWS * COLUMNS / timer(*arrays).min


random = np.random.default_rng(0)
a, b = random.standard_normal((2, SIZE, SIZE), np.float32)
expected = np.einsum("ik,kj->ij", a, b)  # unlike `@`, it leaves no threads spinning
for step, threads in [(plain, 1), (vectorised, 1), (tiled, 1), (packed, 1), (threaded, 2)]:
    s, C = step()
    kernel = te.build(s, [A, B, C], threads=threads)
    c = np.zeros((SIZE, SIZE), np.float32)
    seconds = kernel.time_evaluator(number=1, repeat=1 if step is plain else 30)(a, b, c).min
    np.testing.assert_allclose(c, expected, atol=1e-3)
    rate = 2 * SIZE**3 / seconds
    print(f"{step.__name__:12}{rate / 1e9:7.1f} GFLOP/s {rate / peak(threads):5.0%} of peak")
print(te.lower(s, [A, B, C]))
