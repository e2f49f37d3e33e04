"""Stages that are no formulas: loops from `tir.ir_builder`, and a call of Python."""

import numpy as np

from tilewright import te, tir

BINS = 8
x = te.placeholder((te.var("n"),), name="x")
scale = te.var("scale", "float32")  # a number that each call is given
scaled = x * scale


def count(ins, outs):
    ib = tir.ir_builder.create()
    values, counts = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])
    with ib.for_range(0, BINS) as number:
        counts[number] = 0
    with ib.for_range(0, ins[0].shape[0]) as i:
        number = ib.let("number", te.floor(values[i]).astype("int32"))
        with ib.if_scope(te.all(number >= 0, number < BINS)):
            counts[number] += 1
    return ib.get()


@te.register_func("example.sort")
def sort(source, destination):
    destination[:] = np.sort(source)


counts = te.extern((BINS,), [scaled], count, "counts", "int32")
ranked = te.extern(
    (BINS,), [counts], lambda ins, outs: tir.call_packed("example.sort", *ins, *outs)
)
doubled = te.compute((BINS,), lambda i: ranked[i] << 1, "doubled")

s = te.create_schedule(doubled.op)
print(te.lower(s, [x, scale, doubled]))
values = np.random.default_rng(0).random(1000, np.float32)
te.build(s, [x, scale, doubled])(values, 10.0, result := np.empty(BINS, np.int32))
expected = np.bincount((values * np.float32(10)).astype(int))[:BINS]
np.testing.assert_array_equal(result, 2 * np.sort(expected))
