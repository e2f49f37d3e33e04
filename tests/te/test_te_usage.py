"""The public API as TVM's users spell it."""

import numpy as np
import pytest

from tilewright import te


def whole_numbers(*shape):
    return np.random.default_rng(0).integers(-4, 5, shape).astype("float32")


def build(*arguments, **options):
    return te.build(te.create_schedule(arguments[-1].op), arguments, **options)


@pytest.mark.parametrize(("M", "N", "K"), [(64, 96, 32), (37, 64, 13)])
@pytest.mark.parametrize("step", range(7))
def test_the_gemm_walk_through(step, M, N, K):
    """Step 0 is plain; then blocking, vectors, permutation, packing, a write cache, threads."""
    bn, k = 32, te.reduce_axis((0, K), "k")
    A, B = te.placeholder((M, K), name="A"), te.placeholder((K, N), name="B")
    packed = te.compute((N / bn, K, bn), lambda big, k, little: B[k, big * bn + little], "packed")
    if step < 4:
        C = te.compute((M, N), lambda m, n: te.sum(A[m, k] * B[k, n], axis=k), name="C")
    else:
        C = te.compute((M, N), lambda m, n: te.sum(A[m, k] * packed[n // bn, k, n % bn], axis=k))
    s = te.create_schedule(C.op)
    if step >= 5:
        CC = s.cache_write(C, "global")
        mo, no, mi, ni = s[C].tile(C.op.axis[0], C.op.axis[1], bn, bn)
        s[CC].compute_at(s[C], no)
        mc, nc = s[CC].op.axis
        ko, ki = s[CC].split(s[CC].op.reduce_axis[0], factor=4)
        s[CC].reorder(ko, mc, ki, nc)
        s[CC].vectorize(nc)
        s[CC].unroll(ki)
    elif step >= 1:
        mo, no, mi, ni = s[C].tile(C.op.axis[0], C.op.axis[1], bn, bn)
        ko, ki = s[C].split(s[C].op.reduce_axis[0], factor=4)
        s[C].reorder(mo, no, ko, *((ki, mi) if step < 3 else (mi, ki)), ni)
    if step >= 2:
        s[C].vectorize(ni)
    if step >= 4:
        big, _, little = s[packed].op.axis
        s[packed].vectorize(little)
        s[packed].parallel(big)
    if step == 6:
        s[C].parallel(mo)
    a, b, c = whole_numbers(M, K), whole_numbers(K, N), np.empty((M, N), "float32")
    te.build(s, [A, B, C], target="llvm", name="mmult")(a, b, c)
    np.testing.assert_array_equal(c, a @ b)
    assert ("vectorized" in te.lower(s, [A, B, C], simple_mode=True)) == (step >= 2)


def test_one_kernel_serves_every_size_with_a_factored_sum():
    n, m = te.var("n"), te.var("m")
    A, k = te.placeholder((n, m)), te.reduce_axis((0, m))
    B = te.compute((n,), lambda i: te.sum(A[i, k], axis=k))
    s = te.create_schedule(B.op)
    partial = s.rfactor(B, s[B].split(k, factor=16)[1])
    s[partial].parallel(s[partial].op.axis[0])
    kernel = te.build(s, [A, B])
    for shape in [(0, 3), (3, 0), (1, 1), (5, 16), (300, 41)]:
        a, b = whole_numbers(*shape), np.full(shape[0], np.nan, "float32")
        kernel(a, b)
        np.testing.assert_array_equal(b, a.sum(1))


def test_a_reduction_may_start_anywhere():
    A, k = te.placeholder((9,)), te.reduce_axis((-1, 2))
    B = te.compute((7,), lambda i: te.sum(A[i + k + 1], k))
    a, b = whole_numbers(9), np.empty(7, "float32")
    build(A, B)(a, b)
    np.testing.assert_array_equal(b, a[:-2] + a[1:-1] + a[2:])


def test_cache_write_keeps_a_stage_attached_to_its_reduction():
    A, k = te.placeholder((3, 5)), te.reduce_axis((0, 5))
    B = te.compute(A.shape, lambda i, j: A[i, j] + 1)
    C = te.compute((3,), lambda i: te.sum(B[i, k], k))
    s = te.create_schedule(C.op)
    cache = s.cache_write(C, "local")
    s[s.cache_read(B, "local", [cache])].compute_at(s[cache], k)
    a, c = whole_numbers(3, 5), np.empty(3, "float32")
    te.build(s, [A, C])(a, c)
    np.testing.assert_array_equal(c, (a + 1).sum(1))


@pytest.mark.parametrize("name", ["größe", "层", 'a "b" \\ %c\n', "", "exp", "kernel", "0"])
def test_any_name_will_do(name):
    A = te.placeholder((te.var(name), te.var(name)), name=name)
    B = te.compute(A.shape, lambda i, j: A[i, j] + 1, name)
    a, b = whole_numbers(2, 3), np.empty((2, 3), "float32")
    build(A, B, name=name)(a, b)
    np.testing.assert_array_equal(b, a + 1)


@pytest.fixture(scope="module")
def reverse():
    A = te.placeholder((te.var(),))
    return build(A, te.compute(A.shape, lambda i: A[A.shape[0] - 1 - i]))


@pytest.mark.parametrize(
    ("source", "destination"),
    [np.s_[:9, :9], np.s_[:9, 4:13], np.s_[:18:2, 1:18:2], np.s_[8::-1, 19:10:-1]],
)
def test_arrays_may_overlap_or_have_gaps(reverse, source, destination):
    memory = np.arange(20, dtype="float32")
    expected = memory.copy()
    expected[destination] = memory[source][::-1]
    reverse(memory[source], memory[destination])
    np.testing.assert_array_equal(memory, expected)


def test_time_evaluator(reverse):
    a, b = whole_numbers(5), np.empty(5, "float32")
    timing = reverse.time_evaluator(reverse.entry_name, None, number=2, repeat=3)(a, b)
    assert len(timing.results) == 3
    assert timing.min == min(timing.results) and timing.median == sorted(timing.results)[1]
    assert timing.mean == pytest.approx(sum(timing.results) / 3)
    np.testing.assert_array_equal(b, a[::-1])


def test_operators_on_conditions_and_a_single_reader():
    A = te.placeholder((9,))
    B = te.compute((9,), lambda i: te.if_then_else((i > 1) & ~(i > 6) | (i == 0), abs(A[i]), -1))
    s = te.create_schedule(B.op)
    s.cache_read(A, "local", B)
    a, b, i = whole_numbers(9), np.empty(9, "float32"), np.arange(9)
    te.build(s, [A, B])(a, b)
    np.testing.assert_array_equal(b, np.where((i > 1) & ~(i > 6) | (i == 0), abs(a), -1))


def test_a_long_formula():
    A = te.placeholder((150,))
    B = te.compute((), lambda: sum(A[i] for i in range(150)))
    a, b = whole_numbers(150), np.empty((), "float32")
    build(A, B)(a, b)
    assert b == a.sum()


def test_an_index_does_not_wrap_when_compared_with_narrow_data():
    labels = te.placeholder((2,), "uint8")
    hot = te.compute((2, 300), lambda i, j: labels[i] == j)
    build(labels, hot)(np.array([3, 255], "uint8"), result := np.empty((2, 300), "bool"))
    assert np.argwhere(result).tolist() == [[0, 3], [1, 255]]
