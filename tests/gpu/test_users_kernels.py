"""Reductions across threads, scans and hand-written loops, on each kind of GPU."""

import numpy as np
import pytest
from models import Net

import tilewright as tw
from tilewright import te, tir
from tilewright.te.hybrid import allocate, bind, output_tensor

BLOCK, X, Y = map(te.thread_axis, ("blockIdx.x", "threadIdx.x", "threadIdx.y"))
VALUES = np.random.default_rng(0).standard_normal((7, 45), np.float32)


def run(schedule, tensors, shapes, gpu):
    inputs = [tensor for tensor in tensors if tensor.is_placeholder]
    results = [np.full(s, 77, t.dtype) for t, s in zip(tensors[len(inputs) :], shapes, strict=True)]
    te.build(schedule, tensors, **gpu)(*[VALUES] * len(inputs), *results)
    return results


def test_threads_share_reductions_and_all_receive_the_totals(gpu):
    x = te.placeholder((te.var(), te.var()))
    k = te.reduce_axis((0, x.shape[1]))
    best = te.comm_reducer(
        lambda a, b: [te.if_then_else(a[0] > b[0], *pair) for pair in zip(a, b, strict=True)],
        lambda *_: (-np.inf, -1),
    )
    peak, place = te.compute(x.shape[:1], lambda i: best((x[i, k], k), axis=k))
    y = te.compute(x.shape, lambda i, j: x[i, j] - peak[i] + place[i])
    s = te.create_schedule(y)
    block, row = s[y].split(y.op.axis[0], 2)
    s[y].bind(block, BLOCK)
    s[y].bind(row, Y)
    s[y].bind(s[y].split(y.op.axis[1], 8)[1], X)
    s[peak].compute_at(s[y], row)
    s[peak].bind(s[peak].split(k, 6)[1], X)  # fewer than there are, and no power of two
    (found,) = run(s, [x, y], [VALUES.shape], gpu)
    expected = VALUES - VALUES.max(1, keepdims=True) + VALUES.argmax(1)[:, None]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_reduction_across_two_indices(pocl):
    x, (i, j) = te.placeholder(VALUES.shape), (te.reduce_axis((0, n)) for n in VALUES.shape)
    total = te.compute((), lambda: te.sum(x[i, j], [i, j]))
    s = te.create_schedule(total)
    s[total].bind(i, Y)
    s[total].bind(s[total].split(j, 8)[1], X)
    s[total].set_store_predicate(te.all(X.var == 0, Y.var == 0))
    np.testing.assert_allclose(run(s, [x, total], [()], pocl)[0], VALUES.sum(), rtol=1e-5)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda stage, i, k: stage.set_store_predicate(X.var == 1), "never be stored"),
        (lambda stage, i, k: stage.set_store_predicate(i < 3), "test of thread indices"),
        (lambda stage, i, k: stage.reorder(k, i), "outside the reduction"),
    ],
)
def test_mistakes_in_a_reduction_across_threads(mistake, cause):
    x, k = te.placeholder(VALUES.shape), te.reduce_axis((0, 45))
    total = te.compute((7,), lambda i: te.sum(x[i, k], k))
    (s := te.create_schedule(total))[total].bind(k, X)
    with pytest.raises(te.ScheduleError, match=cause):
        mistake(s[total], *total.op.axis, k)
        te.lower(s, [x, total])


def test_a_scan_is_a_launch_for_each_step(gpu):
    shape = te.var(), te.var()
    x, state = te.placeholder(shape), te.placeholder(shape)
    first = te.compute((1, shape[1]), lambda _, i: x[0, i])
    turned = te.compute(shape, lambda t, i: state[t - 1, shape[1] - 1 - i])
    update = te.compute(shape, lambda t, i: turned[t, i] + x[t, i])
    s = te.create_schedule(y := te.scan(first, update, state))
    for tensor in (first, turned, update):
        for pair in zip(s[tensor].split(tensor.op.axis[1], 16), (BLOCK, X), strict=True):
            s[tensor].bind(*pair)
    expected = VALUES.copy()
    for t in range(1, 7):
        expected[t] += expected[t - 1, ::-1]
    np.testing.assert_array_equal(run(s, [x, y], [VALUES.shape], gpu)[0], expected)


@te.hybrid.script
def mirrored_sums(x):
    totals, y = allocate((7,)), output_tensor(x.shape)
    for row in bind("blockIdx.x", 7):
        totals[row] = 0.0
        for i in range(int(abs(x[row, 0]) * 9)):
            totals[row] += x[row, i]
    for row in bind("blockIdx.x", 7):
        held = allocate((45,), "float32", "shared")
        for i in bind("threadIdx.x", 45):
            held[i] = x[row, i]
        for i in bind("threadIdx.x", 45):
            y[row, i] = held[44 - i] + totals[6 - row]
    return y


def test_a_script_with_two_launches_and_shared_memory(gpu):
    y = mirrored_sums(x := te.placeholder(VALUES.shape))
    (found,) = run(te.create_schedule(y), [x, y], [VALUES.shape], gpu)
    np.testing.assert_allclose(found, mirrored_sums(VALUES), atol=1e-5)


def test_a_tree_in_shared_memory_gets_its_barriers(gpu):
    def code(ins, outs):
        ib = tir.ir_builder.create()
        ib.scope_attr(BLOCK, "thread_extent", 7)
        ib.scope_attr(X, "thread_extent", 64)
        held = ib.allocate("float32", 64, scope="shared")
        with ib.if_scope(X < 45):
            held[X] = tir.call_pure_extern("float32", "fabs", ins[0][BLOCK, X])
        with ib.else_scope():
            held[X] = 0.0
        with ib.for_range(0, 6) as level, ib.if_scope((32 >> level) > X):
            held[X] += held[X + (32 >> level)]
        with ib.if_scope(X == 0):
            ib.buffer_ptr(outs[0])[BLOCK] = held[0]
        return ib.get()

    y = te.extern((7,), [x := te.placeholder(VALUES.shape)], code)
    (found,) = run(te.create_schedule(y), [x, y], [(7,)], gpu)
    np.testing.assert_allclose(found, abs(VALUES).sum(1), rtol=1e-5)


@te.hybrid.script
def running_total(x):
    y = output_tensor(x.shape)
    for row in range(x.shape[0]):
        for i in range(x.shape[1]):
            y[row, i] = x[row, i] + (y[row, i - 1] if i > 0 else 0.0)
    return y


def test_a_custom_operator_runs_where_it_can(pocl, custom_operator):
    custom_operator("Total")(running_total)
    custom_operator("Mirror")(lambda x: te.compute(x.shape, lambda i, j: x[i, x.shape[1] - 1 - j]))
    custom_operator("Bound")(mirrored_sums)
    net = Net()
    x = net.input(VALUES)
    y = net.Mirror(net.Total(net.Bound(x, domain="test"), domain="test"), domain="test")
    module = tw.compile(net.model(y), **pocl)
    assert [step.place for step in module._compiled.program.steps] == ["opencl", "cpu", "opencl"]
    expected = mirrored_sums(VALUES).cumsum(1)[:, ::-1]
    np.testing.assert_allclose(module.run(net.feed)[y], expected, atol=1e-4)
