"""A matrix product around an intrinsic of your own: a register tile, in LLVM's vectors or in C.

python examples/te/tensorize.py [SIZE]
"""

import sys

import numpy as np

from tilewright import te, tir

ROWS = 6
C_SOURCE = """
void clear(float *c, int stride) {
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < COLUMNS; j++) c[i * stride + j] = 0;
}

void accumulate(float *c, int stride, const float *a, int pitch, const float *b, int depth) {
    typedef float row __attribute__((vector_size(4 * COLUMNS), aligned(4)));
    row sums[ROWS];
    for (int i = 0; i < ROWS; i++) sums[i] = *(row *)(c + i * stride);
    for (int k = 0; k < depth; k++)
        for (int i = 0; i < ROWS; i++) sums[i] += a[i * pitch + k] * ((const row *)b)[k];
    for (int i = 0; i < ROWS; i++) *(row *)(c + i * stride) = sums[i];
}
"""


def declared(depth, columns, code):
    """A tile of the result, from some rows of the left factor and a panel of the right."""
    a, b = te.placeholder((ROWS, depth), name="a"), te.placeholder((depth, columns), name="b")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute((ROWS, columns), lambda i, j: te.sum(a[i, k] * b[k, j], k), "c")
    # The rows of these two lie in larger matrices, so their strides are left open.
    binds = {x: tir.decl_buffer(x.shape, name=x.name, strides=[te.var(), 1]) for x in (a, c)}
    return te.decl_tensor_intrin(c.op, code, "tile", binds)


def in_vectors(depth, columns):
    """It takes the whole depth, so it needs only a body."""
    vector = f"float32x{columns}"

    def code(ins, outs):
        (a, b), (c,), ib = ins, outs, tir.ir_builder.create()
        sums = ib.allocate(vector, (ROWS,), "sums", scope="local")
        for i in range(ROWS):
            sums[i] = 0.0
        with ib.for_range(0, depth, "k") as k:
            for i in range(ROWS):
                factors = a.vload([i, k]).astype(vector), b.vload([k, 0], vector)
                sums[i] = tir.call_llvm_pure_intrin(vector, "llvm.fmuladd", *factors, sums[i])
        for i in range(ROWS):
            ib.emit(c.vstore([i, 0], sums[i]))
        return ib.get()

    return declared(depth, columns, code)


def in_c(depth, columns):
    """It may take a part of the depth, so it has a reset and an update."""

    def calling(name, *arguments):
        ib = tir.ir_builder.create()
        sizes = f"#define ROWS {ROWS}\n#define COLUMNS {columns}\n"
        ib.scope_attr(None, "pragma_import_c", sizes + C_SOURCE)
        ib.emit(tir.call_extern("void", name, *arguments))
        return ib.get()

    def code(ins, outs):
        (a, b), (c,) = ins, outs
        tile = c.access_ptr("rw"), c.strides[0]
        factors = a.access_ptr("r"), a.strides[0], b.access_ptr("r"), depth
        return None, calling("clear", *tile), calling("accumulate", *tile, *factors)

    return declared(depth, columns, code)


def product(a, b, intrinsic=in_vectors, columns=16, step=None):
    """The schedule of a @ b. With AVX-512, 64 columns are best. `step` cuts the depth."""
    (rows, depth), width = a.shape, b.shape[1]
    panels = te.compute(
        (-(-width // columns), depth, columns),
        lambda p, k, j: te.if_then_else(p * columns + j < width, b[k, p * columns + j], 0),
        "panels",
    )
    k = te.reduce_axis((0, depth), "k")
    c = te.compute(
        (rows, width), lambda i, j: te.sum(a[i, k] * panels[j // columns, k, j % columns], k), "c"
    )
    s = te.create_schedule(c.op)
    tile, panel, i, j = s[c].tile(*c.op.axis, ROWS, columns)
    block, tile = s[c].split(tile, 16)  # its rows stay in the cache while the panels go by
    part, k = s[c].split(k, step or depth)
    s[c].reorder(block, panel, tile, part, i, k, j)
    s[c].tensorize(i, intrinsic(step or depth, columns))
    s[c].vectorize(j)  # for partial tiles, which keep their loops
    s[c].parallel(s[c].fuse(block, panel))
    s[panels].vectorize(panels.op.axis[2])
    s[panels].parallel(panels.op.axis[0])
    return s, [a, b, c]


def main(size=768):
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    c = np.empty((size, size), np.float32)
    for intrinsic, step in ((in_vectors, None), (in_c, min(size, 128))):
        factors = te.placeholder(a.shape, name="a"), te.placeholder(b.shape, name="b")
        kernel = te.build(*product(*factors, intrinsic, step=step))
        seconds = kernel.time_evaluator(number=3)(a, b, c).mean
        np.testing.assert_allclose(c, a @ b, atol=1e-3)
        print(f"{intrinsic.__name__}: {2 * size**3 / seconds / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
