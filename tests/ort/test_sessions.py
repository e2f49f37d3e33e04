"""Sessions, beside ONNX Runtime's own."""

import queue
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from models import assert_close, floats, parsed, run_apart
from onnxruntime.capi import onnxruntime_pybind11_state as their_errors

import tilewright as tw
from tilewright import api, ort
from tilewright.ort.capi import onnxruntime_pybind11_state as errors

VARIED = """
    varied (float[N, ?, 3] x, float[3] w, int64 k, seq(float[2]) s, optional(float[2]) o)
        => (float[?, ?, ?] y, float[] z, seq(float[2]) t, float[A, B, C] v)
    <float[3] w = {1, 2, 3}> {
        y = Add(x, w)
        z = Gather <axis = 2> (x, k)
        t = Identity(s)
        v = Neg(x)
    }
"""
FEED = {"x": floats(2, 4, 3), "k": np.array(1), "s": [floats(2), -floats(2)]}
SCALING = """
    scaling (float[N, M] x) => (float[N, M] y, float[N, M] z) <float two = {2}> {
        y = Mul(x, two)
        z = Neg(x)
    }
"""
ENGINES = pytest.mark.parametrize("engine", [ort, onnxruntime], ids=["ours", "theirs"])


def serialised(text):
    return parsed(text).SerializeToString()


def described(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    model = parsed(VARIED)
    model.producer_name, model.domain, model.doc_string = "maker", "org.example", "modèle"
    model.graph.doc_string = "its graph"
    onnx.helper.set_model_props(model, {"character": "a\nb", "empty": ""})
    onnx.save(model, path := tmp_path_factory.mktemp("model") / "varied.onnx")
    both = ort.InferenceSession(path), onnxruntime.InferenceSession(path)
    path.unlink()
    return both


@pytest.fixture
def compiled_with(monkeypatch):
    """The options of each call of `compile`."""
    calls, compile = [], api.compile
    monkeypatch.setattr(api, "compile", lambda x, **how: calls.append(how) or compile(x, **how))
    return calls


def test_metadata(sessions):
    ours, theirs = sessions
    for part in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert described(getattr(ours, part)()) == described(getattr(theirs, part)())
    for name, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)
    assert ours.get_providers() == theirs.get_providers()
    assert ours.get_provider_options() == theirs.get_provider_options()
    assert ours._model_path == theirs._model_path


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        (None, {}),
        ([], {}),
        (("v", "y", "v"), {}),
        (None, {"x": [[[1, 2, 3]]], "s": []}),
        (None, {"x": floats(3, 4, 2).T}),
        (None, {"w": floats(3), "o": floats(2)}),
        (None, {"w": None, "unknown": None}),
        (["y"], {"k": np.array([1])}),
    ],
)
def test_what_a_run_takes(sessions, names, changes):
    assert_close(*(session.run(names, FEED | changes) for session in sessions))


@pytest.mark.parametrize(
    ("names", "feed", "kind", "words"),
    [
        (["q"], FEED, "InvalidArgument", "no output named 'q'"),
        (None, FEED | {"q": floats(1)}, "InvalidArgument", "no input named 'q'"),
        (None, FEED | {"x": np.ones((1, 1, 3))}, "InvalidArgument", "must be float32"),
        (None, FEED | {"x": floats(1, 3)}, "InvalidArgument", "must have shape"),
        (None, FEED | {"k": np.array(7)}, "InvalidArgument", "out of range"),
        (None, {"x": FEED["x"]}, ValueError, r"\['k', 's'\]"),
        ("y", FEED, TypeError, "must be a list"),
    ],
)
def test_a_bad_run_raises_the_same_class(sessions, names, feed, kind, words):
    kinds = [getattr(m, kind) if isinstance(kind, str) else kind for m in (errors, their_errors)]
    with pytest.raises(kinds[1]):
        sessions[1].run(names, feed)
    with pytest.raises(kinds[0], match=words) as caught:
        sessions[0].run(names, feed)
    assert isinstance(caught.value, tw.Error)


@pytest.mark.parametrize(
    ("source", "kind", "words"),
    [
        ("missing.onnx", "NoSuchFile", "Cannot read missing.onnx"),
        (b"junk", "InvalidProtobuf", "not an ONNX model"),
        (serialised(SCALING)[:-9], "InvalidProtobuf", "cut off"),
        (b"", "InvalidArgument", "no graph"),
    ],
)
def test_a_bad_model_raises_the_same_class(source, kind, words):
    with pytest.raises(getattr(their_errors, kind)) as expected:
        onnxruntime.InferenceSession(source)
    with pytest.raises(getattr(errors, kind), match=words) as caught:
        ort.InferenceSession(source)
    assert str(caught.value).split(" : ")[:3] == str(expected.value).split(" : ")[:3]


def test_a_model_that_only_onnx_runtime_can_run_is_refused():
    model = serialised("g (string[1] x) => (string[1] y) { y = Identity(x) }")
    assert onnxruntime.InferenceSession(model).run(None, {"x": ["a"]})
    with pytest.raises(errors.Fail, match="'x' is of type string"):
        ort.InferenceSession(model)


def test_every_exception_and_option_is_there():
    kinds = [
        k for k, v in vars(their_errors).items() if isinstance(v, type) and v.__base__ is Exception
    ]
    assert all(issubclass(getattr(errors, kind), tw.Error) for kind in kinds) and kinds
    for kind in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, kind)(), getattr(onnxruntime, kind)()
        for name in dir(theirs):
            if name[0] != "_" and not callable(default := getattr(theirs, name)):
                assert getattr(ours, name) == getattr(default, "value", default), name


def test_an_input_of_any_rank():
    model = serialised("g (float[] x) => (float[] y) { y = Neg(x) }")
    sessions = ort.InferenceSession(model), onnxruntime.InferenceSession(model)
    assert described(sessions[0].get_inputs()) == described(sessions[1].get_inputs())
    for x in (floats(3), floats(2, 5), floats(7)):
        assert_close(*(session.run(None, {"x": x}) for session in sessions))


def test_threads_and_levels_reach_the_compiler(compiled_with):
    options = ort.SessionOptions()
    ort.InferenceSession(serialised(SCALING), options)
    options.intra_op_num_threads = 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    ort.InferenceSession(serialised(SCALING), options)
    assert [(how["threads"], how["opt_level"]) for how in compiled_with] == [(None, 3), (3, 0)]


def test_a_decoder_with_a_cache_keeps_the_plain_products(compiled_with):
    model = parsed("g (float[n] past_0) => (float[n] present_0) { present_0 = Neg(past_0) }")
    ort.InferenceSession(model.SerializeToString())
    model.opset_import.add(domain="com.microsoft", version=1)
    ort.InferenceSession(model.SerializeToString())
    assert [how["opt_level"] for how in compiled_with] == [2, 3]


@ENGINES
def test_sizes_and_initializers_are_overridden(engine):
    model, options = parsed(SCALING), engine.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    options.add_free_dimension_override_by_name("N", 2)
    options.add_free_dimension_override_by_denotation("DATA_FEATURE", 5)
    options.add_initializer("two", three := engine.OrtValue.ortvalue_from_numpy(np.array(3, "f")))
    session = engine.InferenceSession(model.SerializeToString(), options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 5]
    assert_close(session.run(["y"], {"x": floats(2, 5)}), [floats(2, 5) * three.numpy()])
    with pytest.raises(engine.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, {"x": floats(3, 5)})


def test_options_that_cannot_be_honoured(tmp_path):
    model, options = serialised(SCALING), ort.SessionOptions()
    with pytest.warns(UserWarning, match="no CUDAExecutionProvider"):
        ort.InferenceSession(model, providers=[("CUDAExecutionProvider", {"device_id": 0})])
    with pytest.raises(ValueError, match="one dict for each"):
        ort.InferenceSession(model, providers=["CPUExecutionProvider"], provider_options=[])
    with pytest.raises(errors.NotImplemented, match="built for ONNX Runtime"):
        options.register_custom_ops_library("operators.so")
    with pytest.raises(TypeError, match="must be a SessionOptions"):
        ort.InferenceSession(model, onnxruntime.SessionOptions())
    options.optimized_model_filepath = str(tmp_path / "copy.onnx")
    with pytest.warns(UserWarning, match="the model as it is"):
        ort.InferenceSession(model, options)
    assert onnx.load(tmp_path / "copy.onnx") == parsed(SCALING)
    options.enable_profiling = True
    with pytest.raises(errors.NotImplemented, match="--profile"):
        ort.InferenceSession(model, options)


@ENGINES
def test_values(engine):
    x = floats(2, 3)
    value = engine.OrtValue.ortvalue_from_numpy(x)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.data_ptr(), value.tensor_size_in_bytes()) == (x.ctypes.data, 24)
    value.update_inplace(2 * floats(2, 3))
    session = engine.InferenceSession(serialised(SCALING))
    (z,) = session.run_with_ort_values(["z"], {"x": value})
    assert z.is_tensor() and z.device_name() == "cpu"
    assert_close([z.numpy(), np.from_dlpack(z)], [-2 * floats(2, 3)] * 2)
    assert_close(session.run(["z"], {"x": z}), [x])
    assert engine.OrtValue.ortvalue_from_shape_and_type([4], 7).numpy().dtype == np.int64
    with pytest.raises(RuntimeError):
        engine.OrtValue.ortvalue_from_numpy(x, "cuda")


@ENGINES
def test_bound_memory_is_read_and_written_in_each_run(engine):
    session = engine.InferenceSession(serialised(SCALING))
    binding, x, y = session.io_binding(), floats(2, 3), np.zeros((2, 3), "f")
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        assert_close([y, *binding.copy_outputs_to_cpu()], [2 * x, -x, 2 * x])
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data
    binding.bind_cpu_input("x", floats(1, 3))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("q", x)


def test_a_run_calls_back(sessions):
    calls = queue.Queue()
    for feed in (FEED, FEED | {"k": np.array(7)}):
        sessions[0].run_async(["y"], feed, lambda *given: calls.put(given), "mine")
        outputs, data, message = calls.get(timeout=60)
        assert data == "mine" and ("out of range" in message) == (feed is not FEED)
        assert_close(outputs, [] if message else sessions[1].run(["y"], FEED))


def test_a_seed_repeats_the_draws(monkeypatch):
    monkeypatch.setattr("tilewright.runtime.draws._source", None)
    model = serialised("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }")

    def drawn(seed):
        ort.set_seed(seed)
        return ort.InferenceSession(model).run(None, {"x": floats(9)})[0].tolist()

    assert drawn(1) == drawn(1) != drawn(2)


ENDLESS = """
    endless (float[n, 1] x) => (float[n, 1] y) <int64[1] axes = {1}> {
        n = Shape <end = 1> (x)
        square = Concat <axis = 0> (n, n)
        wide = Expand(x, square)
        y = ReduceSum(wide, axes)
    }
"""


def terminate_in_each_thread():
    """The one kernel would take hours."""
    session, options = ort.InferenceSession(serialised(ENDLESS)), ort.RunOptions()
    long, short, failures = {"x": floats(10**7, 1)}, {"x": floats(3, 1)}, []

    def run(feed):
        with pytest.raises(errors.Fail, match="terminate flag") as caught:
            session.run(None, feed, options)
        failures.append(caught)

    other = threading.Thread(target=run, args=[long])
    other.start()
    threading.Timer(0.3, setattr, [options, "terminate", True]).start()
    run(long)
    other.join()
    run(short)
    assert len(failures) == 3
    options.terminate = False
    assert_close(session.run(None, short, options), [3 * short["x"]])


def test_terminate_stops_runs_in_progress():
    run_apart(terminate_in_each_thread)
