"""Products on Intel's AMX: with a stand-in, and natively if this CPU has it."""

import errno
import re
import struct
import threading

import numpy as np
import pytest
from amx_stand_in import FEATURES, Fault, StandIn, standing_in
from models import Net, assert_close, assert_same, reference
from narrow_cases import bfloat16_model, codes, integer_model
from quantised_models import quantised_network

import tilewright as tw
from tilewright import te
from tilewright.compiler import kernel
from tilewright.compiler.choices import candidates_for
from tilewright.compiler.driver import compile_model
from tilewright.compiler.options import Options
from tilewright.kernels.amx_matmul import AmxMatmul
from tilewright.records.entries import Hardware
from tilewright.runtime import host
from tilewright.target import Machine, exported_machines, portable_machines

AMX = "-mattr=+amx-int8,+amx-bf16"
HERE, X86 = f"llvm {AMX}", "llvm -mtriple=x86_64-linux-gnu"
XEON = f"{X86} -mcpu=sapphirerapids"
CONVOLUTIONS = [
    ((2, 24, 9, 7), (40, 24, 3, 3), {"pads": [1] * 4, "dilations": [1, 2]}),
    ((1, 38, 6, 7), (18, 19, 2, 3), {"group": 2, "pads": [0, 1, 1, 0], "strides": [1, 2]}),
    ((1, 70, 8, 9), (19, 70, 1, 1), {"strides": [2, 1]}),
    ((1, 21, 40), (9, 21, 5), {"pads": [2, 1]}),
]
full = pytest.mark.full


@pytest.fixture
def stand_in(monkeypatch):
    with standing_in(monkeypatch) as stand_in:
        yield stand_in


@pytest.fixture(params=["stand-in", "native"])
def templates(request, monkeypatch):
    """Lets code for `HERE` run, and gives the names of the templates that get chosen."""
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    elif not host.features() >= FEATURES:
        pytest.skip("needs AMX")
    names, choose = [], kernel.default_for

    def noted(*arguments):
        names.append(type(template := choose(*arguments)).__name__)
        return template

    monkeypatch.setattr(kernel, "default_for", noted)
    return names


def dumped(model, target, level, precision=None):
    options = Options(Machine(target), precision=precision, dumps={level: []})
    program = compile_model(model, options).program
    return "\n".join(options.dumps[level]), FEATURES.intersection(program.platform.features)


def byte_product(rows=40, depth=128, columns=48, shape=None):
    net = Net()
    left, right = codes(net, "uint8", rows, depth), codes(net, "int8", depth, columns)
    y = net.MatMulInteger(net.input(left, shape), right)
    return net.model(y), net.feed, {y: np.int32(left) @ right}


def float_product():
    net = Net()
    return net.model(net.MatMul(net.input(net.normal(40, 128)), net.normal(128, 64)))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("uint8", "int8"),
        pytest.param("int8", "uint8", marks=full),
        pytest.param("int8", "int8", marks=full),
        pytest.param("uint8", "uint8", marks=full),
    ],
)
def test_integer_products_are_exact(templates, left, right):
    model, feed, expected = integer_model(left, right, convolutions=CONVOLUTIONS)
    assert_same(tw.compile(model, target=HERE, threads=3).run(feed), expected)
    # Less their zero point, the grouped convolution's unsigned weights need 16 bits.
    assert templates.count("AmxMatmul") == 1 + len(CONVOLUTIONS) - (right == "uint8")


def test_any_number_of_rows(templates):
    net = Net()
    right = codes(net, "int8", 67, 290)
    y = net.MatMulInteger(net.input(codes(net, "uint8", 1, 67), ("n", 67)), right, np.uint8(9))
    module = tw.compile(net.model(y), target=HERE, threads=2)
    for rows in (0, 1, 31, 32, 33, 100):
        left = codes(net, "uint8", rows, 67)
        np.testing.assert_array_equal(module.run({"x0": left})[y], (np.int32(left) - 9) @ right)
    assert "AmxMatmul" in templates


def test_a_quantised_convolution_of_open_size_with_its_epilogue(templates):
    net = Net()
    x = net.input(codes(net, "uint8", 1, 20, 5, 5), ("n", 20, "h", "w"))
    weights, bias = codes(net, "int8", 35, 20, 3, 3, bound=64), np.arange(35, dtype="int32") * 99
    # Powers of two, so that no rounding differs.
    factors = x, 1 / 16, np.uint8(121), weights, 1 / 64, np.int8(0)
    y = net.QLinearConv(*factors, 2.0, np.uint8(128), bias, pads=[1] * 4)
    model = net.model(net.Transpose(y, perm=[0, 2, 3, 1]))
    module = tw.compile(model, target=HERE)
    for shape in [(1, 20, 1, 1), (2, 20, 7, 5)]:
        feed = {x: codes(net, "uint8", *shape)}
        assert_same(module.run(feed), reference(model, feed))
    assert templates == ["AmxMatmul"]


@full
def test_a_saved_network_gives_the_same_bits_as_on_vectors(templates, tmp_path):
    path, _, feed = quantised_network(tmp_path, "QDQ", "int8", per_channel=True)
    expected = tw.compile(path).run(feed)
    assert "AmxMatmul" not in templates
    tw.compile(path, target=HERE).save(tmp_path / "model.tw")
    assert_same(tw.load(tmp_path / "model.tw").run(feed), expected, tolerance=0)
    assert "AmxMatmul" in templates


def test_bfloat16_products(templates):
    net = Net()

    def values(*shape):
        """They lose nothing to rounding."""
        return np.float32(net.random.integers(-100, 100, shape) / 64)

    dense = net.MatMul(net.Transpose(net.input(values(45, 29))), values(45, 19))
    left = net.input(values(2, 3, 17, 35), (2, 3, "m", "k"))
    outputs = [
        net.Relu(net.Add(dense, values(19))),
        net.MatMul(left, net.input(values(3, 35, 21), (3, "k", "n"))),
        net.Conv(net.input(values(1, 32, 12, 12)), values(32, 32, 3, 3), pads=[1] * 4),
        net.MatMul(net.input(values(2, 9)), values(9, 5)),
    ]
    module = net.check(*outputs, target=HERE, precision="bf16")
    assert templates.count("AmxMatmul") == 3
    no_depth = {left: values(2, 3, 17, 0), "x2": values(3, 0, 21)}
    result = module.run(net.feed | no_depth)[outputs[1]]
    np.testing.assert_array_equal(result, np.zeros((2, 3, 17, 21)))


@full
def test_bfloat16_products_beside_those_too_small_for_tiles(templates):
    model, feed = bfloat16_model()
    assert_same(tw.compile(model, target=HERE, precision="bf16").run(feed), reference(model, feed))
    assert "AmxMatmul" in templates


def test_factors_are_rounded_to_bfloat16_and_padding_spreads_no_nan(templates):
    import ml_dtypes

    net = Net()
    left, right = net.normal(9, 1001), net.normal(1001, 35)
    left[0, 0], left[1, 1000], right[1000, 34] = np.nan, np.inf, np.inf
    y = net.MatMul(net.input(left), right)
    module = tw.compile(net.model(y), target=HERE, precision="bf16")
    left, right = (np.float64(x.astype(ml_dtypes.bfloat16)) for x in (left, right))
    assert_close(module.run(net.feed)[y], np.float32((left[..., None] * right).sum(axis=1)))
    assert "AmxMatmul" in templates


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=full)])
def test_the_tuners_candidates_are_exact(templates, monkeypatch, stride):
    model, feed, expected = byte_product(70, 72, 150)
    offered, choose = [], kernel.default_for

    def noting(workload, options):
        offered.extend(candidates_for(workload, options).values())
        assert all(min(each.traits(workload).values()) > 0 for each in offered)
        return choose(workload, options)

    monkeypatch.setattr(kernel, "default_for", noting)
    tw.compile(model, target=HERE)
    assert {type(each).__name__ for each in offered} == {"AmxMatmul", "Matmul"}
    for candidate in [each for each in offered if isinstance(each, AmxMatmul)][::stride]:
        monkeypatch.setattr(kernel, "default_for", lambda *_, chosen=candidate: chosen)
        assert_same(tw.compile(model, target=HERE).run(feed), expected)


@full
@pytest.mark.parametrize("seed", range(30))
def test_random_convolutions_that_write_parts_of_one_result(templates, seed):
    net, exact = Net(seed=seed), Net()

    def pick(low, high, count=None):
        return net.random.integers(low, high, count, endpoint=True).tolist()

    rank, groups, inputs = pick(1, 3), pick(1, 3), pick(64, 75)
    x, zero = codes(net, "uint8", pick(1, 2), groups * inputs, *pick(12, 14, rank)), pick(0, 255)
    taps, options = pick(1, 3 if rank < 3 else 2, rank), {"group": groups}
    options |= {"pads": pick(0, 2, 2 * rank), "dilations": pick(1, 2, rank)}
    options |= {"strides": [1, *pick(1, 3, rank - 1)]}
    filters = [codes(net, "int8", groups * pick(8, 70), inputs, *taps) for _ in range(2)]
    data = net.input(x, ("n", x.shape[1], *"dhw"[:rank]) if seed % 2 else None)
    parts = [net.ConvInteger(data, w, np.uint8(zero), **options) for w in filters]
    floats = exact.input(np.float32(x) - zero)
    twins = [exact.Conv(floats, np.float32(w), **options) for w in filters]
    order = [0, *range(2, rank + 2), 1]
    y = net.Transpose(net.Concat(*parts, axis=1), perm=order)
    z = exact.Transpose(exact.Concat(*twins, axis=1), perm=order)
    actual = tw.compile(net.model(y), target=HERE, threads=2).run(net.feed)[y]
    np.testing.assert_array_equal(actual, reference(exact.model(z), exact.feed)[z])
    assert "AmxMatmul" in templates


def scheduled_product(left, right, name, *, rows=48, is_packed=True, outer_words=None):
    a = te.placeholder((rows, 128), left, "a")
    b = te.placeholder((32, 48, 4) if is_packed else (128, 48), right, "b")
    k = te.reduce_axis((0, 128), "k")

    def element(i, j):
        weight = b[k // 4, j, k % 4] if is_packed else b[k, j]
        return te.sum(a[i, k].astype("int32") * weight.astype("int32"), axis=k)

    c = te.compute((rows, 48), element)
    schedule = te.create_schedule(c.op)
    stage, (i, j) = schedule[c], c.op.axis
    word, part = stage.split(k, 4)
    if outer_words:
        outer, word = stage.split(word, outer_words)
        block, i = stage.split(i, 32)
        stage.reorder(block, outer, i, j, word, part)
    stage.tensorize(i, name)
    return schedule, [a, b, c]


@pytest.mark.parametrize(
    ("left", "right", "name", "options"),
    [
        ("uint8", "int8", "tdpbusd", {"rows": 37, "outer_words": 16}),
        ("int8", "int8", "tdpbssd", {}),
        ("int8", "uint8", "tdpbsud", {"rows": 16}),
        ("uint8", "uint8", "tdpbuud", {"rows": 64}),
    ],
)
def test_a_user_tensorizes_by_name(templates, left, right, name, options):
    net, rows = Net(), options.get("rows", 48)
    built = te.build(*scheduled_product(left, right, name, **options), target=HERE)
    a, b = codes(net, left, rows, 128), codes(net, right, 128, 48)
    c = np.full((rows, 48), 7, "int32")
    built(a, b.reshape(32, 4, 48).transpose(0, 2, 1).copy(), c)
    np.testing.assert_array_equal(c, np.int32(a) @ np.int32(b))


def test_a_user_tensorizes_bfloat16_of_open_depth(templates):
    import ml_dtypes

    steps = te.var("steps")
    a = te.placeholder((16, steps * 16, 2), "bfloat16", "a")
    b = te.placeholder((steps * 16, 32, 2), "bfloat16", "b")
    k, half = te.reduce_axis((0, steps * 16), "k"), te.reduce_axis((0, 2), "half")

    def element(i, j):
        term = a[i, k, half].astype("float32") * b[k, j, half].astype("float32")
        return te.sum(term, axis=[k, half])

    c, counter = te.compute((16, 32), element), te.placeholder((steps,), "int32", "counter")
    schedule = te.create_schedule(c.op)
    schedule[c].tensorize(c.op.axis[0], "tdpbf16ps")
    built, random = te.build(schedule, [counter, a, b, c], target=HERE), Net().random
    for count in (0, 3):
        shapes = (16, count * 16, 2), (count * 16, 32, 2)
        left, right = (np.float32(random.integers(-9, 9, shape)) for shape in shapes)
        result = np.full((16, 32), 7, "float32")
        factors = (x.astype(ml_dtypes.bfloat16) for x in (left, right))
        built(np.zeros(count, "int32"), *factors, result)
        np.testing.assert_array_equal(result, np.einsum("ikh,kjh->ij", left, right))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (f"{XEON} {AMX}", {"rows": 20}, "must be a multiple of 16"),
        (f"{XEON} {AMX}", {"is_packed": False}, "must lie side by side"),
        (XEON, {}, "lacks tdpbusd"),
    ],
)
def test_a_loop_that_does_not_fit_is_refused(target, options, message):
    with pytest.raises(tw.Error, match=message):
        te.build(*scheduled_product("uint8", "int8", "tdpbusd", **options), target=target)


@pytest.mark.parametrize(
    ("precision", "instruction", "extension"),
    [(None, "tdpbusd", "amx-int8"), ("bf16", "tdpbf16ps", "amx-bf16")],
)
def test_the_real_code_keeps_its_sums_in_tiles(precision, instruction, extension):
    model = float_product() if precision else byte_product(64, 256, 64)[0]
    text, features = dumped(model, f"{XEON} {AMX}", "asm", precision)
    blocks = re.split(r"(?m)^\.LBB|^\s+j\w+\s", text)
    found = [re.findall(r"(?m)^\s+(ldtile\w+|tile\w+|tdp\w+)", each) for each in blocks]
    step = ["tileloadd", *["tileloadd", instruction] * 3, instruction]
    expected = [["ldtilecfg"], ["tilezero"] * 4, step, ["tilestored"] * 4, ["tilerelease"]]
    assert sorted(filter(None, found)) == sorted(expected)
    assert features == {extension}


@pytest.mark.parametrize("sizes", [(4, 128, 48), (40, 32, 48), (40, 128, 4)])
def test_small_products_stay_on_vectors(sizes):
    text, features = dumped(byte_product(*sizes)[0], f"{XEON} {AMX}", "asm")
    assert "vpdpbusd" in text and not features


def test_it_is_off_unless_asked(stand_in):
    machines = [
        *map(Machine, ["llvm", "llvm -mcpu=native", "llvm -mattr=+avx2", XEON]),
        Machine(f"{XEON} {AMX},-amx-tile"),
        *portable_machines(Machine("llvm")),
        *exported_machines(None),
        *exported_machines("llvm"),
    ]
    assert not any(machine.extensions & FEATURES for machine in machines)
    for target in (XEON, f"{XEON} -mattr=+amx-tile", f"{XEON} -mattr=+amx-bf16"):
        assert not dumped(byte_product()[0], target, "te")[1]
    assert not dumped(float_product(), f"{XEON} {AMX}", "te")[1]


def test_records_that_were_made_without_it_do_not_apply():
    plain, tiled = (Hardware.of(Machine(target), 4) for target in (XEON, f"{XEON} {AMX}"))
    assert plain.instructions == "AVX-512" and not plain.serves(tiled)


def test_tvms_targets_let_it_through():
    from tilewright.tvm.target import Target, own_target

    machine = Machine(own_target(Target(f"{XEON} -mattr=+amx-tile,+amx-int8,+amx-bf16")))
    assert machine.extensions >= FEATURES


def test_a_saved_model_is_refused_without_it(tmp_path, monkeypatch):
    if "avx2" not in (features := host.features()):
        pytest.skip("needs AVX2")
    monkeypatch.setattr(host, "features", lambda: features - FEATURES)
    tw.compile(byte_product()[0], target=HERE).save(tmp_path / "model.tw")
    with pytest.raises(tw.Error, match="needs amx-int8, which this CPU lacks"):
        tw.load(tmp_path / "model.tw")


@pytest.mark.skipif(host.system(host.triple()) != "linux", reason="only Linux has to be asked")
@pytest.mark.parametrize(
    ("failure", "message"), [(errno.ENOSPC, "signal stack"), (errno.EINVAL, "Linux 5.16")]
)
def test_a_refusal_by_the_system_is_an_error(stand_in, monkeypatch, failure, message):
    monkeypatch.setattr(host, "_request_tiles", lambda: failure)
    model, feed, _ = byte_product()
    with pytest.raises(tw.Error, match=f"refuses.*{message}"):
        tw.compile(model, target=HERE).run(feed)
    assert not stand_in.counts


@pytest.mark.skipif("x86_64" not in host.triple() or "linux" not in host.triple(), reason="Linux's")
def test_the_system_grants_tiles_only_where_there_are_some():
    assert (host._request_tiles() == 0) == ("amx-tile" in host.features())


def test_each_thread_configures_and_releases_its_own_tiles(stand_in):
    model, feed, expected = byte_product(512, 256, 128)
    module = tw.compile(model, target=HERE, threads=3)
    assert_same(module.run(feed), expected)
    caller = threading.Thread(target=module.run, args=[feed])
    caller.start()
    caller.join()
    assert len(stand_in.threads) > 1
    assert stand_in.counts["ldtilecfg"] == stand_in.counts["tilerelease"]
    assert stand_in.counts["tdpbusd"] == 2 * 512 * 256 * 128 // (16 * 64 * 16)


def test_the_stand_in_faults_as_the_cpu_would():
    stand_in = StandIn()

    def configure(widths, heights, palette=1):
        content = np.frombuffer(struct.pack("<B15x3H26x3B13x", palette, *widths, *heights), "u1")
        stand_in.execute("ldtilecfg", content.ctypes.data)

    def fails(fault, action, *arguments):
        with pytest.raises(Fault, match=fault):
            action(*arguments)

    fails("has not asked", stand_in.execute, "tilezero", 0)
    stand_in.permit()
    fails("no configuration", stand_in.execute, "tilezero", 0)
    fails("no such palette", configure, [64] * 3, [16] * 3, 2)
    fails("too large", configure, [64] * 3, [16, 17, 16])
    configure([64, 32, 64], [16] * 3)
    fails("not configured", stand_in.execute, "tilezero", 3)
    fails("shapes do not fit", stand_in.execute, "tdpbusd", 0, 1, 2)
    fails("named twice", stand_in.execute, "tdpbusd", 0, 2, 2)
    other = threading.Thread(target=stand_in._entries["tilezero"], args=[0])
    other.start()
    other.join()
    assert "no configuration" in stand_in.faults[0]
    stand_in.execute("tilerelease")
    fails("no configuration", stand_in.execute, "tilezero", 0)
