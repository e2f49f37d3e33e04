"""`needed_where` skips what fails its tests, and refuses tests that it could not honour."""

from types import SimpleNamespace

import numpy as np
import pytest

from tilewright import te


@pytest.fixture
def t():
    """Row sums, of which only the first `counts` terms are not zero."""
    a, n = te.placeholder((5, 7), name="a"), te.placeholder((5,), "int32", "n")
    counts, k = te.compute((5,), lambda i: n[i] - 1, "counts"), te.reduce_axis((0, 7), "k")
    b = te.compute((5, 7), lambda i, j: te.if_then_else(j < counts[i], a[i, j], 0), "b")
    c = te.compute((5,), lambda i: te.sum(b[i, k], k), "c")
    d = te.compute((5,), lambda i: c[i] + 1, "d")
    s, (i,) = te.create_schedule(d.op), c.op.axis
    return SimpleNamespace(s=s, counts=counts, c=c, d=d, C=s[c], i=i, k=k, arguments=[a, n, d])


def test_terms_are_skipped_but_never_the_reset(t):
    t.C.needed_where(t.k < t.counts[t.i], t.counts[t.i] > 0)
    t.C.compute_at(t.s[t.d], t.d.op.axis[0])
    assert "if " in te.lower(t.s, t.arguments)
    a, n = np.arange(35, dtype="f").reshape(5, 7), np.int32([4, 1, 8, 0, 2])
    d = np.empty(5, "f")
    te.build(t.s, t.arguments)(a, n, d)
    np.testing.assert_array_equal(d, (a * (np.arange(7) < n[:, None] - 1)).sum(1) + 1)


def test_a_test_of_spatial_axes_lies_inside_the_reduction(t):
    t.C.needed_where(t.counts[t.i] > 0)
    loops = te.lower(t.s, t.arguments)
    assert loops.index("c[i] = 0.0") < loops.index("if 0 < counts[i]")


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (lambda t: t.C.needed_where(t.k), "it takes conditions"),
        (lambda t: t.C.needed_where([t.k < 3]), "it takes conditions"),
        (lambda t: t.C.needed_where(t.C.split(t.k, 2)[0] < 2), "k.outer is not one of op.axis"),
        (lambda t: t.C.needed_where(t.k < te.var("m")), "m is not one of"),
        (lambda t: t.C.needed_where(t.c[t.i] < 9), "c is not one of"),
        (lambda t: t.C.needed_where(t.d[t.i] < 9), "d is not one of"),
        (lambda t: t.C.needed_where(t.counts[t.k] > 0), "may lie outside"),
        (lambda t: t.s[t.d].needed_where(t.d.op.axis[0] < 3), "receives every element"),
        (
            lambda t: (t.C.needed_where(t.k < t.counts[t.i]), t.s[t.counts].compute_inline()),
            "needs all of counts",
        ),
        (lambda t: (t.C.needed_where(t.k < 3), t.s.cache_write(t.c, "local")), "cache_write first"),
        (lambda t: (t.C.needed_where(t.k < 3), t.s.rfactor(t.c, t.k)), "before rfactor"),
    ],
)
def test_refusals(t, request_, message):
    with pytest.raises(te.ScheduleError, match=message):
        request_(t)
        te.lower(t.s, t.arguments)
