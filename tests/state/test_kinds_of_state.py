"""Which inputs are state, what they start as, and the models that fit no usual pattern."""

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
import stateful_models as models
from models import assert_same, compiled_and_loaded, floats, parsed, steps
from stateful_models import ByHand, Case

import tilewright as tw
from tilewright.frontends.state.pairs import paired


@pytest.mark.parametrize(
    "pairs",
    [
        {"past_key_values.0.key": "present.0.key", "past_key_values.10.key": "present.10.key"},
        {"past_key_values.0.encoder.value": "present.0.encoder.value"},
        {"past_key_values.0.key": "present_key_values.0.key"},
        {"past.0.key": "present.0.key", "past.0.value": "present.0.value"},
        {"past_key_0": "present_key_0", "past_value_self_0": "present_value_self_0"},
        {"past_0": "present_0", "past_1": "present_1", "past": "present"},
        {"past_0_1": "present_0_1", "past_1_0": "present_1_0"},
        {"past_key_values_0_0": "output_past_key_values_0_0"},
        {"past_key_values_0_1": "present_0_1"},
        {"cache_0": "output_cache_0", "memory": "new_memory"},
        {"state": "stateN", "h": "hn", "c0": "cn", "x_in": "x_out"},
        {"initial_h": "h_n", "in_cache1": "out_cache1", "hiddenIn": "hiddenOut"},
    ],
)
def test_auto_pairs_the_usual_names(pairs):
    inputs = ["input", "in_0", "input_ids", "x", "image"]
    outputs = ["output", "out_0", "output_ids", "logits", "output_image"]
    assert paired("auto", [*inputs, *pairs], [*outputs, *reversed(pairs.values())]) == pairs


SUM = parsed(
    "sum (float[n] x, float[n] a) => (float[n] b, float[n] y) { b = Add(a, x) y = Neg(b) }"
)


def model_of(past, body):
    return parsed(f"m (float[n] x, {past} a) => (b, y) {{ y = Neg(x) {body} }}")


@pytest.mark.parametrize(
    ("model", "state", "message"),
    [
        (SUM, "auto", r"no pair among the inputs \['x', 'a'\] and the outputs \['b', 'y'\]"),
        (SUM, "automatic", "must be 'auto', or a dict"),
        (SUM, {}, "must be 'auto', or a dict"),
        (SUM, ["a"], "must be 'auto', or a dict"),
        (SUM, {"b": "a"}, "no input named 'b'"),
        (SUM, {"a": "z"}, "no output named 'z'"),
        (SUM, {"a": "b", "x": "b"}, "to 2 inputs"),
        (model_of("float[2]", "b = Cast<to = 7>(a)"), {"a": "b"}, "cannot take the output"),
        (model_of("float[2]", "b = Concat<axis = 0>(a, a)"), {"a": "b"}, "cannot take the output"),
        (model_of("float[m]", "b = Neg(a)"), {"a": "b"}, "axis 0 of the state a.*shapes="),
        (model_of("seq(float[2])", "b = Identity(a)"), {"a": "b"}, "must be tensors"),
    ],
)
def test_bad_state_is_refused(model, state, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(model, state=state)


def test_only_a_model_with_state_has_streams():
    with pytest.raises(tw.Error, match="no state"):
        tw.compile(SUM).stream()


def test_a_stream_takes_destinations_but_keeps_its_state_to_itself():
    stream, x, y = tw.compile(SUM, state={"a": "b"}).stream(), floats(3), np.empty(3, np.float32)
    with pytest.raises(tw.Error, match="no input named 'a'"):
        stream.run({"x": x, "a": x})
    with pytest.raises(tw.Error, match="no output named 'b'"):
        stream.run({"x": x}, out={"b": y})
    with pytest.raises(tw.Error, match="must have shape"):
        stream.run({"x": x[0]})
    first = stream.run({"x": x})["y"]
    assert stream.run({"x": x}, out={"y": y})["y"] is y
    np.testing.assert_array_equal([first, y], [-x, -2 * x])


def test_a_cache_keeps_its_batch_size():
    case = models.standard_attention()
    stream, by_hand = tw.compile(case.model, state="auto").stream(), ByHand(case, 2)
    by_hand.check(stream, 2)
    with pytest.raises(tw.Error, match="'batch' is 1 in 'input_ids', but 2 in the stream"):
        stream.run({"input_ids": [[1]]})
    by_hand.check(stream, 1)


def case_of(text, start, feed=lambda random, count: {"x": random.random((2, count), "f4")}):
    """`start` has the shapes of inputs whose outputs' names end in _out."""
    return Case(
        parsed(text),
        {name: f"{name}_out" for name in start},
        lambda _: {name: np.zeros(shape, np.float32) for name, shape in start.items()},
        lambda random, _, __, count: feed(random, count),
    )


UNUSUAL = {
    "a last axis, three parts and a reader of the past": case_of(
        """m (float[b, n] x, float[?, ?] a) => (a_out, y, z) {
            w = Neg(x)
            a_out = Concat<axis = -1>(a, x, w)
            y = Identity(a_out)
            z = Abs(a)
        }""",
        {"a": (2, 0)},
    ),
    "two paces and new rows in front": case_of(
        """m (float[2, n] x, float[2, p] a, float[2, q] b, float[2, r] c)
            => (a_out, b_out, c_out, y) {
            a_out = Concat<axis = 1>(a, x)
            b_out = Concat<axis = 1>(b, x, x)
            c_out = Concat<axis = 1>(x, c)
            y = Concat<axis = 1>(a_out, b_out, c_out)
        }""",
        dict.fromkeys("abc", (2, 0)),
    ),
    "the last chunk, whose length has the input's name": case_of(
        """m (float[2, n] x, float[2, n] a) => (a_out, y) {
            a_out = Identity(x)
            y = Concat<axis = 1>(a, x)
        }""",
        {"a": (2, 0)},
    ),
    "two that change places, and a scalar": case_of(
        """m (float[2, n] x, float a, float b) => (a_out, b_out, y) {
            total = ReduceSum<keepdims = 0>(x)
            a_out = Add(b, total)
            b_out = Identity(a)
            y = Sub(a, b)
        }""",
        {"a": (), "b": ()},
    ),
    "a cache that a branch reads, and a sequence": case_of(
        """m (float[2, n] x, float[2, p] a) => (a_out, y, parts) {
            a_out = Concat<axis = 1>(a, x)
            first = ReduceMin<keepdims = 0>(x)
            limit = Constant<value_float = 0.3>()
            is_low = Less(first, limit)
            y = If(is_low) <
                then_branch = low () => (u) { u = Neg(a_out) },
                else_branch = high () => (v) { v = Abs(a) }
            >
            parts = SplitToSequence(a_out)
        }""",
        {"a": (2, 0)},
    ),
    "runs that need the fallback": case_of(
        """m (float[b, n] x, float[b, n] w, float[b, p] a) => (a_out, y) {
            scaled = Mul(x, w)
            a_out = Concat<axis = 1>(a, scaled)
            y = Neg(a_out)
        }""",
        {"a": (2, 0)},
        lambda random, count: {
            "x": random.random((2, count), "f4"),
            "w": random.random((2, 1), "f4"),
        },
    ),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_state(name, tmp_path):
    case = UNUSUAL[name]
    for module in compiled_and_loaded(case.model, tmp_path, state=case.pairs):
        ByHand(case, 2).check(module.stream(), 2, 1, 3, 1, 50, 2)


def test_a_swapped_cache_that_grows_is_supplied_too():
    model = parsed("""
        m (int64[b, n] x, int64[b, t] attention_mask, int64[b, n] position_ids, int64[b, p] past)
        => (present, y) {
            new = Add(x, position_ids)
            present = Concat<axis = 1>(new, past)
            y = Add(present, attention_mask)
        }""")
    stream = tw.compile(model, state="auto").stream()
    for tokens in ([10, 20], [30], [40]):
        stream.run({"x": np.array([tokens])})
    assert stream.run({"x": np.array([[50]])})["y"].tolist() == [[55, 44, 33, 11, 22]]


def test_a_run_may_override_a_default(tmp_path):
    model = parsed("""
        m (float[n] x, float[p] past, float gain) => (present, y) <float gain = {2.0}> {
            scaled = Mul(x, gain)
            present = Concat<axis = 0>(past, scaled)
            y = Identity(present)
        }""")
    for module in compiled_and_loaded(model, tmp_path, state="auto"):
        stream = module.stream()
        stream.run({"x": [1]})
        stream.run({"x": [1, 2], "gain": 10})
        assert stream.run({"x": [3]})["y"].tolist() == [2, 10, 20, 6]


@pytest.mark.parametrize(
    ("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)]
)
def test_a_cache_of_halves_is_written_in_place(name, dtype):
    model = parsed(f"""
        m ({name}[1, n, 3] x, {name}[1, p, 3] past) => (present, y) {{
            doubled = Add(x, x)
            present = Concat<axis = 1>(past, doubled)
            y = Neg(present)
        }}""")
    module = tw.compile(model, state="auto")
    assert ("append_rows",) in [step.operators for step in steps(module)]
    stream, x = module.stream(), floats(1, 5, 3).astype(dtype)
    stream.run({"x": x[:, :3]})
    assert_same(stream.run({"x": x[:, 3:]}), {"y": -(x + x)}, 0)


@pytest.mark.parametrize("options", [{"opt_level": 0}, {"shapes": {"input_ids": (2, -1)}}])
@pytest.mark.parametrize("make", [models.grouped, models.merged])
def test_state_with_other_options(make, options):
    case = make()
    ByHand(case, 2).check(tw.compile(case.model, state=case.pairs, **options).stream(), 3, 1, 1)


def test_spare_capacity_takes_no_memory():
    model = parsed("""
        m (float[8, n, 256] x, float[8, p, 256] past) => (present, y) {
            present = Concat<axis = 1>(past, x)
            y = Size(present)
        }""")
    module, x = tw.compile(model, state="auto"), np.ones((8, 8192, 256), np.float32)
    module.run({"x": x[:, :1]})
    stream, before = module.stream(), psutil.Process().memory_info().rss
    stream.run({"x": x})
    assert psutil.Process().memory_info().rss - before < 1.25 * x.nbytes


def test_the_commands_take_state(tilewright):
    case = models.grouped()
    onnx.save(case.model, "decoder.onnx")
    tilewright("compile", "decoder.onnx", "--state", "auto", "-o", "decoder.tw")
    ByHand(case, 1).check(tw.load("decoder.tw").stream(), 3, 1)
    shown = tilewright("inspect", "decoder.tw").out
    assert "past_key_values.1.key = present.1.key: float32, in place" in shown
    assert "logits: float32[1, 1, 16]" in tilewright("run", "decoder.tw", "--profile").out
    onnx.save(SUM, "sum.onnx")
    tilewright("compile", "sum.onnx", "--state", "a=b", "-o", "sum.tw")
    assert tilewright("run", "sum.tw").out == "y: float32[1]\n"
    assert "INPUT=OUTPUT" in tilewright("compile", "sum.onnx", "--state", "a", code=1).err


@pytest.mark.full
@pytest.mark.parametrize("make", [models.grouped, models.recurrent])
def test_a_model_with_state_is_tuned(make, tilewright):
    case = make()
    onnx.save(case.model, "model.onnx")
    tilewright(
        "tune", "model.onnx", "--state=auto", "-o", "records", "--trials=2", "--tuner=random"
    )
    ByHand(case, 2).check(tw.compile(case.model, state="auto", records="records").stream(), 3, 1)
