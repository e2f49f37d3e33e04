"""Products on dot-product instructions."""

import re

import numpy as np
import pytest
from emulation import emulate
from models import Net, assert_close, assert_same, reference, steps
from narrow_cases import bfloat16_model, codes, integer_model

import tilewright as tw
from tilewright import te
from tilewright.compiler.driver import compile_model
from tilewright.compiler.options import Options
from tilewright.target import Machine

X86, ARM = "llvm -mtriple=x86_64-linux-gnu", "llvm -mtriple=aarch64-linux-gnu"
full = pytest.mark.full


def assembly(model, target, precision=None):
    options = Options(Machine(target), precision=precision, dumps={"asm": []})
    program = compile_model(model, options).program
    return "\n".join(options.dumps["asm"]), set(program.platform.features)


@pytest.mark.parametrize("cpu", ["x86-64", "haswell", "alderlake", "skx", "cascadelake"])
@pytest.mark.parametrize(
    ("left", "right", "bound"),
    [
        ("uint8", "int8", None),
        ("int8", "int8", 64),
        ("uint8", "uint8", None),
        pytest.param("uint8", "int8", 65, marks=full),
        pytest.param("int8", "uint8", None, marks=full),
    ],
)
def test_integer_products_are_exact(monkeypatch, cpu, left, right, bound):
    model, feed, expected = integer_model(left, right, bound)
    assert_same(tw.compile(model, target=emulate(cpu, monkeypatch)).run(feed), expected)


@pytest.mark.parametrize("cpu", ["haswell", "alderlake"])
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    ("channels", "taps", "options"),
    [
        (3, (7, 7), {"strides": [2, 2], "pads": [3] * 4}),
        (1, (3, 2), {"strides": [3, 1], "dilations": [2, 3], "pads": [5, 0, 1, 2]}),
        (1, (6, 1), {}),
    ],
)
def test_an_image_fills_its_words_from_several_rows(
    monkeypatch, cpu, is_open, channels, taps, options
):
    net = Net()
    image, weights = (
        codes(net, "uint8", 2, channels, 37, 41),
        codes(net, "int8", 19, channels, *taps),
    )
    x = net.input(image, ("n", channels, "h", "w") if is_open else None)
    y = net.ConvInteger(x, weights, np.uint8(130), **options)
    exact = Net()
    z = exact.Conv(exact.input(np.float32(image) - 130), np.float32(weights), **options)
    model, target = net.model(y), emulate(cpu, monkeypatch)
    actual = tw.compile(model, target=target).run(net.feed)[y]
    np.testing.assert_array_equal(actual, reference(exact.model(z), exact.feed)[z])
    settings = Options(Machine(target), dumps={"te": []})
    compile_model(model, settings)
    assert "stacked" in "".join(settings.dumps["te"])


@pytest.mark.parametrize("opt_level", [0, 3])
def test_integer_products_are_exact_on_this_cpu(opt_level):
    model, feed, expected = integer_model("int8", "uint8")
    assert_same(tw.compile(model, opt_level=opt_level, threads=3).run(feed), expected)


@pytest.mark.parametrize("cpu", ["haswell", "alderlake"])
@pytest.mark.parametrize("weight", [-128, -65, -64, 64, 65, 127])
def test_the_greatest_products_do_not_saturate(monkeypatch, cpu, weight):
    net, right = Net(), np.full((4000, 17), weight, "int8")
    right[0] = -np.sign(weight) * 64
    y = net.MatMulInteger(net.input(np.full((3, 4000), 255, "uint8")), right)
    result = tw.compile(net.model(y), target=emulate(cpu, monkeypatch)).run(net.feed)[y]
    assert (result == 255 * right.sum(axis=0)).all()


@pytest.mark.parametrize(("depth", "count"), [(64, 0), (64, 3), (201, 15), (258, 24)])
def test_a_few_large_weights_keep_the_faster_instruction(monkeypatch, depth, count):
    net = Net()
    right = codes(net, "int8", depth, 21, bound=64)
    right[4:6, 0], right[-1] = (127, -128), 127 * (depth % 2)
    # In few columns, so that the added rows are too large together in their turn.
    for pair in net.random.choice(depth // 2, count, replace=False):
        right[2 * pair : 2 * pair + 2, 1 + pair % 3] = (-128, 127)[pair % 2]
    left = np.concatenate([codes(net, "uint8", 2, 6, depth), np.full((1, 6, depth), 255, "uint8")])
    y = net.MatMulInteger(net.input(left, ("batch", "n", depth)), right, np.uint8(7))
    result = tw.compile(net.model(y), target=emulate("haswell", monkeypatch)).run(net.feed)[y]
    np.testing.assert_array_equal(result, (np.int32(left) - 7) @ right)
    assert "vpmaddubsw" in assembly(net.model(y), f"{X86} -mcpu=haswell")[0]


@pytest.mark.parametrize(
    ("target", "weights", "instruction", "extension"),
    [
        (f"{X86} -mcpu=znver4", 127, "vpdpbusd", "avx512vnni"),
        (f"{X86} -mcpu=haswell -mattr=+avxvnni", 127, "{vex}\tvpdpbusd", "avxvnni"),
        (f"{X86} -mcpu=znver4 -mattr=-avx512vnni", 127, "vpmaddwd", None),
        (f"{X86} -mcpu=haswell", 127, "vpmaddwd", None),
        (f"{X86} -mcpu=haswell", 64, "vpmaddubsw", None),
        (f"{X86} -mcpu=znver4", None, "vdpbf16ps", "avx512bf16"),
        (f"{ARM} -mcpu=neoverse-n1", 127, "sdot", "dotprod"),
        (f"{ARM} -mcpu=neoverse-v1", None, "bfdot", "bf16"),
    ],
)
def test_the_inner_loop_is_the_instruction_without_spills(target, weights, instruction, extension):
    net = Net()
    if weights:
        x = net.input(codes(net, "uint8", 120, 256))
        y = net.MatMulInteger(x, codes(net, "int8", 256, 192, bound=weights), np.uint8(3))
    else:
        y = net.MatMul(net.input(net.normal(120, 256)), net.normal(256, 192))
    text, features = assembly(net.model(y), target, None if weights else "bf16")
    loop = max(re.split(r"(?m)^\.LBB", text), key=lambda block: block.count(instruction))
    loop = re.split(r"\b(jne|b\.ne|cbnz)\b", loop)[0]
    assert loop.count(instruction) >= 8
    assert not re.search(r"[yz]mm\d+, -?\d*\(%r[sb]p\)|\b(str|stp)\s+q", loop)
    assert features - Machine(target).vector_unit.features == {extension} - {None}


def test_float32_code_needs_no_extension():
    net = Net()
    model = net.model(net.MatMul(net.input(net.normal(5, 64)), net.normal(64, 32)))
    assert not {"avx512vnni", "avx512bf16"} & assembly(model, f"{X86} -mcpu=znver4")[1]


def test_bfloat16_products(monkeypatch):
    model, feed = bfloat16_model()
    module = tw.compile(model, target=emulate("znver4", monkeypatch), precision="bf16")
    assert_same(module.run(feed), reference(model, feed))


def test_factors_are_rounded_to_bfloat16_and_summed_in_float32(monkeypatch):
    import ml_dtypes

    net = Net()
    left, right = net.normal(9, 1001), net.normal(1001, 35)
    left[0, 0], left[1, 1] = np.nan, np.inf
    y = net.MatMul(net.input(left), right)
    module = tw.compile(net.model(y), target=emulate("znver4", monkeypatch), precision="bf16")
    left, right = (np.float64(x.astype(ml_dtypes.bfloat16)) for x in (left, right))
    assert_close(module.run(net.feed)[y], np.float32(left @ right))


@pytest.mark.parametrize(("length", "depth"), [(37, 21), (64, 32), (1, 8)])
def test_bfloat16_attention(monkeypatch, length, depth):
    net = Net(23)
    parts = [net.input(net.normal(2, 3, length, depth), (2, 3, "n", depth)) for _ in range(3)]
    model = net.model(net.Attention(*parts, is_causal=1))
    module = tw.compile(model, target=emulate("znver4", monkeypatch), precision="bf16")
    assert any("attention" in step.operators for step in steps(module))
    assert_same(module.run(net.feed), reference(model, net.feed), tolerance=1e-2)


def test_without_the_instructions_bfloat16_is_float32():
    net = Net()
    y = net.MatMul(net.input(net.normal(5, 64)), net.normal(64, 32))
    with pytest.warns(UserWarning, match="no bf16 instructions") as caught:
        net.check(y, target="llvm -mcpu=generic", precision="bf16")
    assert len(caught) == 1


def scheduled_product(left, right, instruction, factor, depth=30):
    a, b = te.placeholder((5, depth), left, "a"), te.placeholder((21, depth), right, "b")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute(
        (5, 21), lambda i, j: te.sum(a[i, k].astype("int32") * b[j, k].astype("int32"), axis=k)
    )
    schedule = te.create_schedule(c.op)
    outer, inner = schedule[c].split(k, factor)
    schedule[c].reorder(outer, inner, c.op.axis[1])
    schedule[c].vectorize(c.op.axis[1])
    schedule[c].tensorize(inner, instruction)
    return schedule, [a, b, c]


def test_a_user_tensorizes_with_a_tail(monkeypatch):
    target, net = emulate("alderlake", monkeypatch), Net()
    kernel = te.build(*scheduled_product("uint8", "int8", "vpdpbusd", 4), target=target)
    a, b, c = codes(net, "uint8", 5, 30), codes(net, "int8", 21, 30), np.empty((5, 21), "int32")
    kernel(a, b, c)
    np.testing.assert_array_equal(c, np.int32(a) @ np.int32(b).T)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("uint8", "int8", "vpmaddubsw", 4), "the instructions are"),
        (("uint8", "int8", "vpdpbusd", 8), "must have the extent 4"),
        (("int8", "uint8", "vpdpbusd", 4), r"(?s)same formula.*left: uint8\[4\].*a: int8\[5, 30\]"),
        (("int8", "int8", "sdot", 4), "lacks sdot. It has .*vpdpbusd"),
    ],
)
def test_a_loop_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(tw.Error, match=message):
        te.build(*scheduled_product(*arguments), target=f"{X86} -mcpu=znver4")
