"""One matcher serves every intrinsic, whatever its formula."""

from textwrap import dedent

import numpy as np
import pytest

from tilewright import te
from tilewright.loops.stmt import Store
from tilewright.schedule.intrinsic import Intrinsic


def paired_term(x, w, k):
    """Of each four terms, the first two make one product."""
    pair = (x(k) + w(1 - k % 2)) * (x(1 - k % 2) + w(k))
    return te.if_then_else(k < 2, pair * 0.5, x(k) * w(k))


def pairs():
    x, w, k = te.placeholder((4,), name="x"), te.placeholder((4,), name="w"), te.reduce_axis((0, 4))

    def update(total, x, w):
        return Store(total(), total() + (x(0) + w(1)) * (x(1) + w(0)) + x(2) * w(2) + x(3) * w(3))

    total = te.compute((), lambda: te.sum(paired_term(x, w, k), k), "total")
    return Intrinsic("pairs", total, update, runs_on=lambda _: True)


def paired_product(term):
    a, b = te.placeholder((3, 20), name="a"), te.placeholder((20, 13), name="b")
    step, k = te.reduce_axis((0, 5), "step"), te.reduce_axis((0, 4), "k")

    def element(i, j):
        value = term(lambda n: a[i, 4 * step + n], lambda n: b[4 * step + n, j], k)
        return te.sum(value, [step, k])

    c = te.compute((3, 13), element, "c")
    s = te.create_schedule(c.op)
    s[c].reorder(step, k, *c.op.axis)
    s[c].unroll(c.op.axis[0])
    s[c].vectorize(c.op.axis[1])
    s[c].tensorize(k, pairs())
    return s, [a, b, c]


def test_a_formula_need_not_be_a_sum_of_products():
    random = np.random.default_rng(0)
    a, b = (np.float32(random.integers(-9, 9, shape)) for shape in ((3, 20), (20, 13)))
    c = np.empty((3, 13), np.float32)
    assert "select" not in te.lower(*paired_product(paired_term))
    te.build(*paired_product(paired_term))(a, b, c)
    extra = (a[:, ::4] * a[:, 1::4]).sum(1, keepdims=True) + (b[::4] * b[1::4]).sum(0)
    np.testing.assert_array_equal(c, a @ b + extra)


def test_each_read_of_an_operand_must_agree():
    def swapped(x, w, k):
        return paired_term(lambda n: x(n) if n is k else w(n), w, k)

    with pytest.raises(te.ScheduleError, match="same formula"):
        te.lower(*paired_product(swapped))


def on_tensor_cores(term=lambda a, b, i, j, k: a[i, k] * b[j, k], scope=None):
    a, b = te.placeholder((16, 8), "float16", "a"), te.placeholder((8, 8), "float16", "b")
    k = te.reduce_axis((0, 8), "k")
    c = te.compute((16, 8), lambda i, j: te.sum(term(a, b, i, j, k), k), "c")
    s = te.create_schedule(c.op)
    group, member, i, j = s[c].tile(*c.op.axis, 2, 2)
    s[c].reorder(k, i, j)
    s[c].bind(thread := s[c].fuse(group, member), te.thread_axis("threadIdx.x"))
    s[c].tensorize(k, "mma.m16n8k8")
    if scope:
        s[s.cache_read(b, scope, [c])].compute_at(s[c], thread)
    return s, [a, b, c]


def test_a_mismatch_shows_both_formulas():
    expected = """\
        A loop does not fit the instruction mma.m16n8k8: it must have the same formula, on the same types.
        def mma.m16n8k8(left: float16[2, 8], right: float16[2, 8], total: float32[2, 2]):
            for k in range(8):
                for i in range(2):
                    for j in range(2):
                        total[i, j] = fma(float32(left[i, k]), float32(right[j, k]), total[i, j])
        def scheduled(a: float16[16, 8], b: float16[8, 8], c.total: float32[2, 2]):
        """  # noqa: E501
    with pytest.raises(te.ScheduleError) as caught:
        te.lower(*on_tensor_cores(lambda a, b, i, j, k: a[i, k] - b[j, k]))
    assert str(caught.value).startswith(dedent(expected))
    assert "k]) - float32(b[" in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"term": lambda a, b, i, j, k: b[j, k] * a[i, k]}, "must follow the same loops as left"),
        ({"term": lambda a, b, i, j, k: (-a[i, k]).astype("float16") * b[j, k]}, "an element in"),
        ({"scope": "local"}, "must be an element in global or shared memory"),
    ],
)
def test_operands_that_do_not_fit_are_refused(options, message):
    with pytest.raises(te.ScheduleError, match=message):
        te.lower(*on_tensor_cores(**options))
