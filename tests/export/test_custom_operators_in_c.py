import numpy as np
from c_programs import NATIVE, linux_only
from models import Net

from tilewright import te, tir

pytestmark = linux_only


def picked(x, picks):
    def code(ins, outs):
        ib = tir.ir_builder.create()
        ib.scope_attr(None, "pragma_import_c", "float twice(float x) { return 2 * x; }")
        with ib.for_range(0, picks.shape[0]) as i:
            ib.buffer_ptr(outs[0])[i] = tir.call_extern("float32", "twice", ins[0][ins[1][i]])
        return ib.get()

    return te.extern(picks.shape, [x, picks], code, "picked", x.dtype)


def test_two_kernels_that_import_one_source_and_check_their_indices(tmp_path, custom_operator):
    custom_operator("Pick")(picked)
    net = Net()
    x, picks = net.input(np.float32([5, 6, 7])), net.input([1, 0], ("count",))
    model = net.model(y := net.Pick(net.Pick(x, picks, domain="test"), picks, domain="test"))
    expected = [{y: np.float32([20, 24])}]
    (found,) = NATIVE.outputs(tmp_path, model, [net.feed], expected, target="llvm")
    np.testing.assert_array_equal(found[y], expected[0][y])
    refused = NATIVE.answer(tmp_path, [{**net.feed, picks: np.int64([3])}])
    assert "picked reads" in refused.stderr and "out of range" in refused.stderr
