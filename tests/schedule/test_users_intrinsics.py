"""Intrinsics that users declare. Each body adds a mark, so a result shows which code has run."""

import numpy as np
import pytest

from tilewright import te, tir

RANDOM = np.random.default_rng(0)


def gemv(rows=4, depth=3, parts=("body", "reset", "update"), **buffer):
    """The body and the reset start from 1000, which no plain loop does."""
    a, b = te.placeholder((depth,), name="a"), te.placeholder((rows, depth), name="b")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute((rows,), lambda i: te.sum(a[k] * b[i, k], k), "c")

    def code(ins, outs):
        def part(name):
            ib = tir.ir_builder.create()
            x, w, y = map(ib.buffer_ptr, (*ins, *outs))
            with ib.for_range(0, outs[0].shape[0]) as i:
                if name != "update":
                    y[i] = 1000.0
                with ib.for_range(0, depth if name != "reset" else 0) as j:
                    y[i] += x[j] * w[i, j]
            return ib.get()

        return [part(name) if name in parts else None for name in ("body", "reset", "update")]

    buffer = {"strides": [te.var(), te.var()]} | buffer
    return te.decl_tensor_intrin(
        c.op, code, "gemv", {b: tir.decl_buffer(b.shape, name="b", **buffer)}
    )


def product(intrinsic, columns=8, depth=3, order="i J K j k", first="j", term=None):
    a, b = te.placeholder((2, depth), name="A"), te.placeholder((columns, depth), name="B")
    k = te.reduce_axis((0, depth), "k")
    term = term or (lambda x, w: x * w)
    c = te.compute((2, columns), lambda i, j: te.sum(term(a[i, k], b[j, k]), k), "C")
    s = te.create_schedule(c.op)
    loops = dict(
        zip("iJjKk", [c.op.axis[0], *s[c].split(c.op.axis[1], 4), *s[c].split(k, 3)], strict=True)
    )
    if "K" not in order:
        order = order.replace("k", "K k")
    s[c].reorder(*map(loops.get, order.split()))
    s[c].tensorize(loops[first], intrinsic)
    return s, [a, b, c]


def marks(schedule, tensors, columns, depth):
    a, b = (np.float32(RANDOM.integers(-9, 9, (rows, depth))) for rows in (2, columns))
    te.build(schedule, tensors)(a, b, c := np.full((2, columns), 77, np.float32))
    return (c - a @ b.T)[1].tolist()


@pytest.mark.parametrize(
    ("parts", "depth", "order", "first"),
    [
        (["body"], 3, "i J j k", "j"),
        (["reset", "update"], 3, "i J j k", "j"),
        (["reset", "update"], 9, "i J K j k", "j"),
        (["body", "reset", "update"], 9, "K i J k j", "k"),
        (["body", "update"], 9, "i K J j k", "j"),
        (["body", "update"], 9, "i J K k j", "k"),
    ],
)
def test_each_total_is_started_once(parts, depth, order, first):
    scheduled = product(gemv(parts=parts), 8, depth, order, first)
    assert marks(*scheduled, 8, depth) == [1000] * 8


@pytest.mark.parametrize("parts", [["body", "update"], ["reset", "update"]])
@pytest.mark.parametrize("is_open", [False, True])
def test_partial_tiles_keep_their_loops(parts, is_open):
    sizes = (te.var(), te.var()) if is_open else (6, 7)
    assert marks(*product(gemv(parts=parts), *sizes), 6, 7) == [1000] * 4 + [0] * 2


@pytest.mark.parametrize("depth", [0, 2])
def test_a_reduction_too_short_for_the_body_still_starts(depth):
    scheduled = product(gemv(parts=["body", "update"]), 8, te.var())
    assert marks(*scheduled, 8, depth) == [0] * 8


def test_an_open_size_takes_the_extent_of_its_loop():
    assert marks(*product(gemv(rows=te.var()), 6, 6), 6, 6) == [1000] * 6


def test_an_elementwise_intrinsic_on_a_window_of_a_larger_tensor():
    x = te.placeholder((9,), name="x")
    pairs = te.compute((1, 8), lambda _, i: x[i] + x[i + 1])

    def code(ins, outs):
        return outs[0].vstore([0, 0], ins[0].vload(0, "float32x8") - ins[0].vload(1, "float32x8"))

    a = te.placeholder((3, 17))
    c = te.compute((3, 16), lambda row, i: a[row, i] + a[row, i + 1])
    s = te.create_schedule(c)
    s[c].tensorize(s[c].split(c.op.axis[1], 8)[1], te.decl_tensor_intrin(pairs.op, code))
    te.build(s, [a, c])(
        values := RANDOM.random((3, 17), np.float32), found := np.empty((3, 16), "f4")
    )
    np.testing.assert_array_equal(found, -np.diff(values))


@pytest.mark.parametrize(
    ("scheduled", "cause"),
    [
        (lambda: product(gemv(rows=2)), "must have the extent 2"),
        (lambda: product(gemv(), first="J"), "has 3 loops"),
        (lambda: product(gemv(parts=["body"]), depth=6), "needs an update"),
        (lambda: product(gemv(strides=None), depth=6), r"strides \[3, 1\], not \[6, 1\]"),
        (lambda: product(gemv(offset_factor=8)), "a multiple of 8"),
        (lambda: product(gemv(scope="local")), "in local memory"),
        (lambda: product(gemv(), term=lambda x, w: x * -w), "must be in memory"),
    ],
)
def test_refusal(scheduled, cause):
    with pytest.raises(te.ScheduleError, match=cause):
        te.lower(*scheduled())


def test_a_mismatch_shows_both_formulas():
    with pytest.raises(te.ScheduleError, match="same formula") as caught:
        te.lower(*product(gemv(), term=lambda x, w: x - w))
    assert "fma(a[k], b[i, k], c[i])" in str(caught.value)
    assert "(A[i, k.inner] - B[j.outer * 4 + j.inner, k.inner])" in str(caught.value)
