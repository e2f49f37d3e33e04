"""If, Loop, Scan, models' own functions and the ONNX backend, against ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from models import assert_close, assert_same, floats, reference

import tilewright as tw
from tilewright import onnx_backend

full = pytest.mark.full
YES, NO = np.array(True), np.array(False)


def parsed(text, opset=20):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    return onnx.parser.parse_model(header + text.replace("FUNCTION", FUNCTION))


def feed_of(model, values):
    return {info.name: np.asarray(v) for info, v in zip(model.graph.input, values, strict=True)}


FUNCTION = '<domain: "own", opset_import: ["": 20, "own": 1]>'
NESTED = """g (int64 n, float[b, 2] x) => (float[b, 2] y, float[?, b, 2] all)
<float[2, 2] w = {0.5, -1, 0.25, 0.75}, int64 two = {2}, int64 zero = {0}> {
  t = Transpose(w)  e = Tanh(x)
  y, all = Loop(n, , x) <body = outer (int64 i, bool c, float[b, 2] s) => (bool d, u, row) {
    d = Identity(c)  m = Mod(i, two)  even = Equal(m, zero)
    u = If(even) <
      then_branch = a () => (float[b, 2] p) { p = MatMul(s, t) },
      else_branch = b () => (float[b, 2] q) {
        q = Loop(i, , s) <body = inner (int64 j, bool f, float[b, 2] r) => (bool h, v) {
          h = Identity(f)  k = MatMul(r, w)  v = Add(k, e)
        }>
      }>
    row = Mul(s, u)
  }>
}"""
GROWING = """g (float[n] x, float most) => (float[?] y, float[?] sums) {
  total = ReduceSumSquare<keepdims = 0>(x)  go = Less(total, most)
  y, sums = Loop("", go, x) <body = b (int64 i, bool c, float[?] s) => (bool d, u, float sum) {
    u = Concat<axis = 0>(s, x, s)  sum = ReduceSumSquare<keepdims = 0>(u)  d = Less(sum, most)
  }>
}"""
SWAPPING = """g (int64 n, float[2] a, float[3] b) => (float[?] p, float[?] q, int64[?] counts) {
  p, q, counts = Loop(n, , a, b) <
    body = l (int64 i, bool c, float[?] s, float[?] t) => (bool d, u, v, int64 j) {
      d = Identity(c)  u = Identity(t)  v = Identity(s)  j = Identity(i)
    }>
}"""
UNEVEN = """g (bool c, float[n, 3] x) => (float[?, ?] y, int64[2] shape) {
  z = If(c) <
    then_branch = a () => (float[?, ?] p) { p = Concat<axis = 0>(x, x) },
    else_branch = b () => (float[?, ?] q) { r = Relu(x) k = NonZero(r) q = Cast<to = 1>(k) }>
  y = Softmax(z)  shape = Shape(z)
}"""
GUARDED = """g (bool c, float[2, 3] x, int64[2] i) => (float[?, ?] y) {
  y = If(c) <
    then_branch = a () => (p) { [pick] p = Gather(x, i) },
    else_branch = b () => (q) { s = Constant<value_ints = [4, 4]>() [bad] q = Reshape(x, s) }>
}"""
SCAN = """
g (float[3] s, float[3, n] a, float[n, 3] b) => (float[3] t, float[3, n] p, float[n, 3] q) {
  t, p, q = Scan<num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
    scan_output_axes = [1, 0], scan_output_directions = [0, 1],
    body = l (float[3] r, float[3] x, float[3] y) => (float[3] u, float[3] v, float[3] w) {
      m = Mul(r, x)  u = Add(m, y)  v = Sub(u, s)  w = Identity(y)
    }>(s, a, b)
}"""
SCAN_8 = """g (int64[b] n, float[b, 2] s, float[b, t, 2] a) => (float[b, 2] e, float[b, t, 2] p) {
  e, p = Scan<num_scan_inputs = 1, directions = [1],
    body = l (float[2] r, float[2] x) => (float[2] u, float[2] v) { u = Add(r, x) v = Mul(r, x) }
  >(n, s, a)
}"""
FUNCTIONS = """g (float[n] x, bool c) => (float[n] a, float[n] b, float[n] d) {
  top = Constant<value_float = 0.5>()
  a = own.Limit(x)  b = own.Limit<slope = 0.5>(x, top)  d = own.Maybe<steep = 3.0>(c, x)
}
FUNCTION Limit <slope: float = 0.25> (x, most) => (y) {
  a = LeakyRelu<alpha: float = @slope>(x)  y = Clip(a, , most)
}
FUNCTION Maybe <steep> (c, x) => (y) {
  y = If(c) <
    then_branch = a () => (float[?] p) { p = own.Limit<slope: float = @steep>(x) },
    else_branch = b () => (float[?] q) {
      k = Constant<value_float: float = @steep>()  q = Mul(x, k)
    }>
}"""
CASES = {
    "nested": (NESTED, 20, [(5, floats(3, 2)), (1, floats(700, 2)), (2, floats(0, 2))]),
    "growing": (GROWING, 20, [(floats(3), np.float32(most)) for most in (1e4, 30)]),
    "swapping": (SWAPPING, 20, [(n, floats(2), floats(3)) for n in (3, 2, 0, -1)]),
    "uneven": (UNEVEN, 20, [(YES, floats(2, 3)), (NO, floats(5, 3)), (YES, floats(90, 3))]),
    "scan": (SCAN, 20, [(floats(3), floats(3, n), floats(n, 3)) for n in (4, 1)]),
    "scan 8": (SCAN_8, 8, [([3, 1], floats(2, 2), floats(2, 3, 2))]),
    "functions": (FUNCTIONS, 20, [(floats(9), YES), (floats(4), NO)]),
}


@pytest.mark.filterwarnings("error:Compiling the model")
@pytest.mark.parametrize("level", [3, *(pytest.param(n, marks=full) for n in range(3))])
@pytest.mark.parametrize("name", CASES)
def test_one_saved_program_serves_every_run(name, level, tmp_path):
    text, opset, runs = CASES[name]
    model = parsed(text, opset)
    tw.compile(model, opt_level=level).save(tmp_path / "model.tw")
    module = tw.load(tmp_path / "model.tw")
    for values in runs:
        feed = feed_of(model, values)
        assert_same(module.run(feed), reference(model, feed))


@full
@pytest.mark.parametrize("name", CASES)
def test_constant_inputs(name):
    text, opset, runs = CASES[name]
    model = parsed(text, opset)
    for values in runs:
        feed = feed_of(model, values)
        assert_same(tw.compile(model, params=feed).run({}), reference(model, feed))


def test_no_iterations_keep_the_state_and_stack_nothing():
    x = floats(3, 2)
    results = tw.compile(parsed(NESTED)).run({"n": np.array(0), "x": x})
    assert_same(results, {"y": x, "all": np.zeros((0, 3, 2), np.float32)})


@pytest.mark.filterwarnings("ignore:Compiling the model")
def test_a_branch_fails_only_when_taken_and_names_its_node():
    module, x = tw.compile(parsed(GUARDED)), floats(2, 3)
    with pytest.raises(tw.Error, match=r"'bad'.*cannot reshape"):
        module.run({"c": NO, "x": x, "i": np.array([1, 0])})
    with pytest.raises(tw.Error, match=r"'pick'.*out of range"):
        module.run({"c": YES, "x": x, "i": np.array([1, 2])})
    assert_close(module.run({"c": YES, "x": x, "i": np.array([1, 0])})["y"], x[::-1])


def test_an_error_in_a_body_ends_a_loop_that_would_not_end():
    model = parsed("""g (float[3] x, bool go) => (float[?] y) {
      y = Loop("", go) <body = l (int64 i, bool c) => (bool d, float v) {
        d = Identity(c)  [pick] v = Gather(x, i)
      }>
    }""")
    with pytest.raises(tw.Error, match=r"'pick'.*out of range"):
        tw.compile(model).run({"x": floats(3), "go": YES})


@pytest.mark.filterwarnings("ignore:Compiling the model")
def test_stacked_outputs_must_keep_their_shape():
    model = parsed(SWAPPING.replace("j = Identity(i)", "j = Identity(s)"))
    with pytest.raises(tw.Error, match="keep their shapes"):
        tw.compile(model).run(feed_of(model, (2, floats(2), floats(3))))


def test_overloads_and_unused_outputs():
    model = parsed("""g (float[3] x) => (a, b) { a = own.F(x)  "", b = own.F:other(x) }
    FUNCTION F (x) => (y) { y = Neg(x) }
    <domain: "own", overload: "other", opset_import: ["": 11]>
    F (x) => (y, z) { y = Neg(x)  z = Unsqueeze<axes = [0]>(x) }""")
    x = floats(3)
    assert_same(tw.compile(model).run({"x": x}), {"a": -x, "b": x[None]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FUNCTIONS.replace("LeakyRelu<alpha: float = @slope>(x)", "own.Maybe(x, x)"), "itself"),
        (FUNCTIONS.replace("<slope = 0.5>", "<angle = 0.5>"), "'angle'"),
        (FUNCTIONS.replace("own.Limit(x)", "own.Limit(x, x, x)"), "more inputs"),
        (
            FUNCTIONS.replace("Mul(", "own.Odd(").replace("own.Limit(x)", "own.Rare(x)"),
            r"own\.Odd, in .*\n  own\.Rare, in",
        ),
        (NESTED.replace("Add(", "own.Odd("), r"own\.Odd, in 'v'"),
        (NESTED.replace("Loop(n, , x)", 'Loop("", "", x)'), "never end"),
        (NESTED.replace("Loop(n, , x)", "Loop(x, , x)"), "trip count"),
        (SWAPPING.replace("u = Identity(t)", "u = Shape(t)"), "types and ranks"),
        (GUARDED.replace("Gather(x, i)", "Add(x, i)"), "'pick'"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.filterwarnings("ignore:Compiling the model")
def test_bad_models(text, message):
    with pytest.raises(tw.Error, match=message):
        model = parsed(text)
        tw.compile(model).run(feed_of(model, (YES, floats(2, 3), [0, 1])))


@full
def test_profile_and_dump(tmp_path):
    def command(*arguments):
        line = [sys.executable, "-m", "tilewright", *arguments, "model.onnx"]
        return subprocess.run(line, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    onnx.save(parsed(NESTED), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", n=4, x=floats(3, 2))
    assert "matmul" in command("run", "--profile", "--inputs", "in.npz")
    command("compile", "--dump-code", "graph", "-o", "model.tw")
    (dump,) = tmp_path.glob("*graph*")
    assert "(body of 'y'):\n    input %'goes on': bool[]" in dump.read_text()


def test_backend():
    x = floats(2, 3)
    (y,) = onnx_backend.run_node(onnx.helper.make_node("Add", ["x", "x"], ["y"]), [x, x])
    assert_close(y, x + x)
    prepared = onnx_backend.prepare(parsed(UNEVEN))
    assert prepared.run([YES, x])["shape"].tolist() == [4, 3]
    assert prepared.run({"c": YES, "x": x})[0].shape == (4, 3)
    with pytest.raises(tw.Error, match="takes 2 inputs"):
        prepared.run(x)
    assert not onnx_backend.is_compatible(parsed(UNEVEN), "TPU")
    assert not onnx_backend.is_compatible(parsed(UNEVEN.replace("Relu", "own.Odd")))


@full
def test_sizes_from_data_inside_a_loop_with_half_floats():
    model = parsed("""g (int64 n, float16[m] x) => (float16[?] y, int64[?] counts) {
      y, counts = Loop(n, , x) <body = l (int64 i, bool c, float16[?] s) => (bool d, u, int64 k) {
        d = Identity(c)  w = Cast<to = 1>(s)  mean = ReduceMean(w)  big = Greater(w, mean)
        at = NonZero(big)  first = Constant<value_int = 0>()  flat = Gather(at, first)
        u = Gather(s, flat)  k = Size(u)
      }>
    }""")
    feed = feed_of(model, (4, floats(300).astype(np.float16)))
    assert_same(tw.compile(model).run(feed), reference(model, feed))
