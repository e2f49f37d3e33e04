"""Hand-written kernels and VTA, in TVM's spellings."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tilewright import tvm
from tilewright.tvm import te, tir, topi

ON_VTA = """
import numpy as np, tvm, vta, vta.testing
from tvm import rpc, te, topi
from vta.testing import simulator

def add(env, remote):
    a = te.placeholder((3, env.BATCH, env.BLOCK_OUT), env.acc_dtype)
    padded = topi.nn.pad(a, [1, 0, 0], name="padded")
    total = te.compute(padded.shape, lambda *i: padded(*i) + 1)
    c = te.compute(padded.shape, lambda *i: total(*i).astype(env.inp_dtype))
    s = te.create_schedule(c.op)
    for tensor, pragma in ((padded, env.dma_copy), (total, env.alu)):
        s[tensor].set_scope(env.acc_scope)
        assert env.acc_scope in tvm.lower(s, [a, c], simple_mode=True)
        s[tensor].pragma(tensor.op.axis[0], pragma)
    s[c].pragma(c.op.axis[0], env.dma_copy)
    assert "left=1 right=1" in vta.lower(s, [a, c])
    with vta.build_config(disabled_pass={"tir.CommonSubexprElimTIR"}):
        vta.build(s, [a, c], tvm.target.Target("ext_dev", host=env.target_host)).save("add.o")
    remote.upload("add.o")
    result = tvm.nd.empty(c.shape, c.dtype, remote.ext_dev(0))
    simulator.clear_stats()
    remote.load_module("add.o")(tvm.nd.array(np.ones(a.shape, a.dtype), result.device), result)
    print(result.numpy()[:, 0, 0].tolist(), simulator.stats()["alu_counter"])

vta.testing.run(add)
"""


def test_a_script_imports_vta(tmp_path):
    (tmp_path / "script.py").write_text(ON_VTA)
    command = [sys.executable, "-m", "tilewright", "tvm", "script.py"]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    assert output.stdout == "[1, 2, 2, 2, 1] 5\n"


def test_boards_are_refused():
    with pytest.raises(tvm.TVMError, match="pynq"):
        tvm.vta.program_fpga(None)
    with pytest.raises(tvm.TVMError, match="'de10nano' is not supported"):
        b = (a := te.placeholder((1,))) + 1
        tvm.build(te.create_schedule(b.op), [a, b], tvm.target.vta("de10nano"))


def test_packed_functions_and_a_number(tmp_path):
    @tvm.register_func("test.facade.negate", override=True)
    def negate(x, y):
        tvm.nd.array(-x.numpy()).copyto(y)

    a, b, bias = te.placeholder((5, 7)), te.placeholder((19, 7)), te.var("bias", dtype="float32")
    c = tvm.contrib.cblas.matmul(a, b, transb=True)
    d = te.extern(c.shape, [c], lambda i, o: tir.call_packed("test.facade.negate", *i, *o), tag="x")
    e = te.compute(d.shape, lambda i, j: d[i, j] + bias)
    kernel = tvm.build(te.create_schedule(e.op), [a, b, e, bias])
    left, right = (np.random.default_rng(0).random(x.shape, np.float32) for x in (a, b))
    kernel(tvm.nd.array(left), tvm.nd.array(right), result := tvm.nd.empty(e.shape), 10.0)
    np.testing.assert_allclose(result.numpy(), 10 - left @ right.T, rtol=1e-6)
    with pytest.raises(tvm.TVMError, match="cannot be saved"):
        kernel.export_library(tmp_path / "kernel.so")
    with pytest.raises(tvm.TVMError, match="override=True"):
        tvm.register_func("test.facade.negate", negate)
    assert tvm.get_global_func("test.facade.absent", allow_missing=True) is None


def test_an_intrinsic_from_clang():
    x = te.placeholder((4,), "int32")
    source = 'extern "C" int flip(int *y, int *x) { for (int i = 4; i--;) y[i] = ~x[i]; return 0; }'
    flip = te.decl_tensor_intrin(
        te.compute((4,), lambda i: tir.call_intrin("int32", "tir.bitwise_not", x[i])).op,
        lambda ins, outs: tir.call_extern("int32", "flip", outs[0].data, ins[0].access_ptr("r")),
        default_buffer_params={"offset_factor": 1},
    )
    a = te.placeholder((8,), "int32")
    s = te.create_schedule((b := te.compute((8,), lambda i: ~a[i])).op)
    outer, inner = s[b].split(b.op.axis[0], 4)
    s[b].tensorize(inner, flip)
    s[b].pragma(outer, "import_llvm", tvm.contrib.clang.create_llvm(source))
    assert "flip" in tvm.lower(s, [a, b])
    tvm.build(s, [a, b])(tvm.nd.array(np.arange(8, dtype="i4")), found := tvm.nd.empty(8, "int32"))
    assert found.numpy().tolist() == list(range(-1, -9, -1))


def test_the_reference_convolution():
    random = np.random.default_rng(0)
    x, w = random.integers(-9, 9, (2, 3, 6, 7)), random.integers(-9, 9, (4, 3, 2, 3))
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (2, 2)]), (2, 3), (2, 3))
    expected = np.tensordot(windows[:, :, ::2], w, [(1, 4, 5), (1, 2, 3)]).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(topi.testing.conv2d_nchw_python(x, w, (2, 1), (1, 2)), expected)
