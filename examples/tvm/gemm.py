"""The classic walk from a plain matrix product to a fast one, each step checked and timed.

tilewright tvm gemm.py [SIZE]
"""

import sys
import timeit

import numpy
import tvm
from tvm import te

M = K = N = int(sys.argv[1]) if len(sys.argv) > 1 else 1024
bn, kfactor, dev = 32, 4, tvm.device("llvm", 0)
a, b = (tvm.nd.array(numpy.random.rand(*s).astype("float32"), dev) for s in ((M, K), (K, N)))

k = te.reduce_axis((0, K), "k")
A, B = te.placeholder((M, K), name="A"), te.placeholder((K, N), name="B")
C = te.compute((M, N), lambda m, n: te.sum(A[m, k] * B[k, n], axis=k), name="C")
answer = numpy.einsum("mk,kn->mn", a.numpy(), b.numpy())  # which leaves no threads spinning


def evaluate(title, number=10):
    func = tvm.build(s, [A, B, C], target="llvm", name="mmult")
    assert func
    c = tvm.nd.array(numpy.zeros((M, N), dtype="float32"), dev)
    func(a, b, c)
    tvm.testing.assert_allclose(c.numpy(), answer, rtol=1e-5)
    seconds = func.time_evaluator(func.entry_name, dev, number=number)(a, b, c).mean
    print(f"{title}: {seconds:f}")
    return seconds


def blocked():
    mo, no, mi, ni = s[C].tile(C.op.axis[0], C.op.axis[1], bn, bn)
    (kaxis,) = s[C].op.reduce_axis
    return mo, no, *s[C].split(kaxis, factor=kfactor), mi, ni


s = te.create_schedule(C.op)
evaluate("Baseline", number=1)

s = te.create_schedule(C.op)
mo, no, ko, ki, mi, ni = blocked()
s[C].reorder(mo, no, ko, ki, mi, ni)
evaluate("Blocking", number=2)
s[C].vectorize(ni)
evaluate("Vectorising")
s[C].reorder(mo, no, ko, mi, ki, ni)
evaluate("Loop order")

packedB = te.compute((N / bn, K, bn), lambda x, y, z: B[y, x * bn + z], name="packedB")
C = te.compute(
    (M, N),
    lambda m, n: te.sum(A[m, k] * packedB[n // bn, k, tvm.tir.indexmod(n, bn)], axis=k),
    name="C",
)


def packing_schedule():
    s = te.create_schedule(C.op)
    panel, _, column = s[packedB].op.axis
    s[packedB].vectorize(column)
    s[packedB].parallel(panel)
    return s


s = packing_schedule()
mo, no, ko, ki, mi, ni = blocked()
s[C].reorder(mo, no, ko, mi, ki, ni)
s[C].vectorize(ni)
evaluate("Packing")

s = packing_schedule()
CC = s.cache_write(C, "global")
mo, no, mi, ni = s[C].tile(C.op.axis[0], C.op.axis[1], bn, bn)
s[CC].compute_at(s[C], no)
mc, nc = s[CC].op.axis
(kaxis,) = s[CC].op.reduce_axis
ko, ki = s[CC].split(kaxis, factor=kfactor)
s[CC].reorder(ko, mc, ki, nc)
s[CC].vectorize(nc)
s[CC].unroll(ki)
evaluate("Write cache")

s[C].parallel(mo)
seconds = evaluate("Threads", number=50)
print(tvm.lower(s, [A, B, C], simple_mode=True))

left, right = a.numpy(), b.numpy()
theirs = timeit.timeit(lambda: numpy.dot(left, right), number=50) / 50
print(f"NumPy: {theirs:f}, so the last step has {theirs / seconds:.2f} of its speed.")
