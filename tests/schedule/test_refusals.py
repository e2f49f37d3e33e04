"""An illegal schedule is refused with its reason, and a legal one prints the loops it promises."""

from textwrap import dedent
from types import SimpleNamespace

import pytest

from tilewright import te


@pytest.fixture
def t():
    """a -> b = 2 * a -> c = row sums of b -> d = b - c."""
    a, k = te.placeholder((6, 10), name="a"), te.reduce_axis((0, 10), "k")
    b = te.compute((6, 10), lambda x, y: a[x, y] * 2, "b")
    c = te.compute((6,), lambda row: te.sum(b[row, k], k), "c")
    d = te.compute((6, 10), lambda i, j: b[i, j] - c[i], "d")
    s = te.create_schedule(d.op)
    (i, j), (row,) = d.op.axis, c.op.axis
    return SimpleNamespace(a=a, b=b, c=c, d=d, s=s, B=s[b], C=s[c], D=s[d], i=i, j=j, k=k, row=row)


REFUSALS = [
    (lambda t: t.D.split(t.i), "exactly one of"),
    (lambda t: t.D.split(t.i, 2, 3), "exactly one of"),
    (lambda t: t.D.split(t.i, 0), "not a positive integer"),
    (lambda t: t.D.split(t.i, nparts=2.5), "not a positive integer"),
    (lambda t: t.D.split(t.i, te.var()), "not a positive integer"),
    (lambda t: t.D.split(t.i, 2, tail="drop"), "'peel', 'halve', 'mask', 'pad'"),
    (lambda t: t.D.split(t.k, 2), "k is not one of its loops"),
    (lambda t: (t.D.split(t.i, 2), t.D.unroll(t.i)), "i is not one of its loops"),
    (lambda t: (t.D.unroll(t.i), t.D.split(t.i, 2)), "already unrolled"),
    (lambda t: (t.D.unroll(t.i), t.D.parallel(t.i)), "already unrolled"),
    (lambda t: t.D.fuse(t.j, t.i), "neighbouring loops"),
    (lambda t: t.D.fuse(), "neighbouring loops"),
    (lambda t: t.C.fuse(t.row, t.k), "cannot be fused with a spatial"),
    (lambda t: t.D.reorder(t.i, t.i), "names a loop twice"),
    (lambda t: t.D.reorder([t.j, t.i]), "not one of its loops"),
    (lambda t: t.D.vectorize([t.j]), "not one of its loops"),
    (lambda t: t.C.parallel(t.k), "race.*rfactor"),
    (lambda t: t.C.vectorize(t.k), "race.*rfactor"),
    (lambda t: (t.D.parallel(t.i), t.D.parallel(t.j)), "inside the parallel loop i"),
    (lambda t: (t.D.vectorize(t.i), t.D.vectorize(t.j)), "inside the vectorized loop i"),
    (lambda t: (t.D.vectorize(t.i), t.C.compute_at(t.D, t.j)), "inside the vectorized loop i"),
    (lambda t: t.C.compute_inline(), "reduction needs loops"),
    (lambda t: t.D.compute_inline(), "d is an argument"),
    (lambda t: t.D.storage_align(t.i, 8, 1), "d is an argument"),
    (lambda t: t.B.storage_align(t.i, 8, 1), "one of op.axis"),
    (lambda t: t.B.storage_align(t.b.op.axis[0], 2.5, 1), "integer"),
    (lambda t: t.B.compute_at(t.d, t.i), "must be a stage"),
    (lambda t: t.B.compute_at(t.D, t.i), "c reads it outside that loop"),
    (lambda t: t.C.compute_at(t.B, t.b.op.axis[0]), "d reads it outside|does not depend"),
    (lambda t: t.C.compute_at(t.C, t.row), "d reads it outside|does not depend"),
    (
        lambda t: (t.B.compute_at(t.C, t.row), t.C.compute_at(t.B, t.b.op.axis[0])),
        "d reads it outside|does not depend",
    ),
    (lambda t: (t.C.compute_at(t.D, t.i), t.D.split(t.i, 2)), "i is not one of its loops"),
    (lambda t: t.s[t.a], "not computed by this schedule"),
    (lambda t: t.s.cache_read(t.b, "shared", [t.d]), "no 'shared' memory"),
    (lambda t: t.s.cache_read(t.a, "local", [t.d]), "does not read a"),
    (lambda t: t.s.cache_read(t.a, "local", []), "at least one reader"),
    (lambda t: (t.D.split(t.i, 2), t.s.cache_write(t.d, "local")), "Call cache_write first"),
    (lambda t: t.s.rfactor(t.c, t.row), "not a reduction loop"),
    (lambda t: t.s.rfactor(t.c, t.k, 2), "out of range"),
    (lambda t: (t.C.split(t.row, 2), t.s.rfactor(t.c, t.k)), "only its reduction loops"),
    (lambda t: t.D.prefetch(t.a, t.i, 1), "read in it"),
    (lambda t: t.D.prefetch(t.b, t.i, 0.5), "integer"),
    (lambda t: t.D.prefetch(t.b, t.j, 1, spread=t.i), "further in"),
    (lambda t: te.lower(t.s, [t.d]), "a is missing"),
    (lambda t: te.lower(t.s, [t.a, t.a, t.d]), "twice"),
    (lambda t: te.lower(t.s, [t.a, t.d, te.compute((1,), lambda i: i)]), "not computed"),
]


@pytest.mark.parametrize(("mistake", "reason"), REFUSALS, ids=[reason for _, reason in REFUSALS])
def test_refusal(t, mistake, reason):
    with pytest.raises(te.ScheduleError, match=reason):
        mistake(t)
        te.lower(t.s, [t.a, t.d])


def copying(size):
    x = te.placeholder((size,), name="x")
    y = te.compute((size,), lambda i: x[i], "y")
    schedule = te.create_schedule(y)
    return schedule, [x, y], schedule[y], y.op.axis[0]


@pytest.mark.parametrize("size", [te.var(), 5000])
def test_long_loops_are_not_unrolled(size):
    schedule, arguments, stage, i = copying(size)
    stage.unroll(i)
    with pytest.raises(te.ScheduleError, match="Split it first"):
        te.lower(schedule, arguments)


def assert_loops(schedule, arguments, expected):
    body = te.lower(schedule, arguments).split("\n", 1)[1]
    assert dedent(body) == dedent(expected).strip()


def test_a_peeled_tail_has_its_own_loop():
    schedule, arguments, stage, i = copying(10)
    stage.vectorize(stage.split(i, 4)[1])
    expected = """
        for i.outer in range(2):
            for i.inner in vectorized(4):
                y[i.outer * 4 + i.inner] = x[i.outer * 4 + i.inner]
        for i.inner in vectorized(2):
            y[i.inner + 8] = x[i.inner + 8]
    """
    assert_loops(schedule, arguments, expected)


def test_a_masked_tail_has_a_test():
    schedule, arguments, stage, i = copying(10)
    stage.parallel(stage.split(i, 4, tail="mask")[0])
    expected = """
        for i.outer in parallel(3):
            for i.inner in range(4):
                if i.outer * 4 + i.inner < 10:
                    y[i.outer * 4 + i.inner] = x[i.outer * 4 + i.inner]
    """
    assert_loops(schedule, arguments, expected)


def test_compute_at_shrinks_the_buffer_and_inlining_removes_it(t):
    t.B.compute_inline()
    t.C.compute_at(t.D, t.i)
    expected = """
        for i in range(6):
            c: float32[1]
            c[0] = 0.0
            for k in range(10):
                c[0] = fma(a[i, k], 2.0, c[0])
            for j in range(10):
                d[i, j] = a[i, j] * 2.0 - c[0]
    """
    assert_loops(t.s, [t.a, t.d], expected)


def test_fusion_divides(t):
    t.D.fuse(t.i, t.j)
    assert "d[i.j.fused // 10, i.j.fused % 10]" in te.lower(t.s, [t.a, t.d])


def test_a_refused_tile_changes_nothing(t):
    before = te.lower(t.s, [t.a, t.d])
    for arguments in [(t.i, t.j, 2, 0), (t.i, t.i, 2, 2)]:
        with pytest.raises(te.ScheduleError):
            t.D.tile(*arguments)
    assert te.lower(t.s, [t.a, t.d]) == before
