"""torch.compile(backend="tilewright"), against eager PyTorch."""

import copy
import gc
import importlib
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch_compiled import assert_close, check, compiled, fresh_inference, torch

import tilewright as tw
from benchmarks import pytorch, turns, zoo
from tilewright import api

nn, functional = torch.nn, torch.nn.functional

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("error:Compiling the model")]


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """The options of each compilation so far, and a weak reference to its module."""

    def counted(model, **options):
        module = compile_model(model, **options)
        seen.append(options | {"params": list(options["params"]), "module": weakref.ref(module)})
        return module

    seen, compile_model = [], api.compile
    monkeypatch.setattr(api, "compile", counted)
    with fresh_inference():
        yield seen


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)).eval()


def test_weights_are_constants_and_compiled_once(compiles):
    model, x = network(), torch.randn(3, 8)
    fast = compiled(model)
    for _ in range(3):
        assert_close(fast(x), model(x))
    assert [len(options["params"]) for options in compiles] == [6]


@pytest.mark.parametrize("way", ["automatic", "dynamic", "marked"])
def test_changing_sizes_share_a_program(compiles, way):
    def function(x):
        rows = (
            x.reshape(x.shape[0] * x.shape[1], 8) + torch.arange(x.shape[0] * x.shape[1])[:, None]
        )
        return model(rows) / x.shape[1] ** 0.5, x.shape[0] * 2

    model = network()
    fast = compiled(function, dynamic=way == "dynamic" or None)
    for shape in [(2, 3, 8), (5, 4, 8), (7, 9, 8), (3, 30, 8)]:
        x = torch.randn(shape)
        if way == "marked":
            torch._dynamo.mark_dynamic(x, [0, 1])
        assert_close(fast(x), function(x))
    assert len(compiles) == (2 if way == "automatic" else 1)


def test_changing_numbers_share_a_program(compiles):
    def function(x, start, scale):
        return x[start : start + 3] * scale + start, torch.ones(start), start + 1

    fast, x = compiled(function, dynamic=True), torch.randn(20, 2)
    for start in range(2, 7):
        assert_close(fast(x, start, start / 3), function(x, start, start / 3))
    assert len(compiles) == 1


def test_the_sizes_of_a_strided_convolution_stay_open(compiles):
    def function(x):
        batch, channels, height, width = (y := convolution(x)).shape
        tokens = y.flatten(2).transpose(1, 2).reshape(batch, height * width, -1, 4).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(tokens, tokens, tokens)
        return mixed.mT.reshape(batch, channels, height, width)[:, :, : (height - 1) // 2] * 2

    convolution = nn.Conv2d(3, 8, 3, stride=2, padding=1)
    fast = compiled(function, dynamic=True)
    for shape in [(2, 3, 11, 14), (4, 3, 16, 9)]:
        assert_close(fast(x := torch.randn(shape)), function(x))
    assert len(compiles) == 1


def test_a_stride_that_varies():
    def function(x, stride):
        return functional.conv1d(x, weight, stride=stride)

    weight, x = nn.Parameter(torch.randn(4, 3, 2)), torch.randn(1, 3, 20)
    for stride in (2, 3):
        check(function, x, stride, dynamic=True)


def test_arithmetic_on_sizes_is_pythons(compiles):
    def function(x):
        length = (y := torch.cat([x, x])).shape[0]
        return y[: int(0.29 * length)] + (7 - length) // 4

    fast = compiled(function, dynamic=True)
    for length in (20, 50, 33):
        assert_close(fast(x := torch.randn(length)), function(x))
    assert len(compiles) == 1


def test_sizes_and_numbers_from_data():
    def function(x):
        kept = x[x > 0]
        return (
            kept * 2 + (3 - 2 * kept.shape[0]) // 4,
            kept.shape[0],
            x.sum().item(),
            (x.max() > 0).item(),
        )

    fast = compiled(function, fullgraph=True)
    for x in (torch.randn(9), -torch.ones(9)):
        assert_close(fast(x), function(x))


def test_graph_breaks(compiles):
    def function(x):
        y = model(x)
        return y.sin() if y.sum() > total else y.cos()

    model, x = network(), torch.randn(3, 8)
    fast = compiled(function)
    for total in (-100, 100):  # noqa: B007 (the function reads it)
        assert_close(fast(x), function(x))
    assert len(compiles) >= 3


def test_branches_and_loops():
    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin() + 1, lambda x: x * 2, (x,))
        return torch.while_loop(
            lambda n, y: n < 3, lambda n, y: (n + 1, y * y), (torch.zeros((), dtype=torch.int64), y)
        )

    for x in (torch.ones(4), -torch.ones(4)):
        check(function, x, fullgraph=True)


CHANGES = {
    "load_state_dict": lambda layer: layer.load_state_dict(nn.Linear(700, 600).state_dict()),
    "one element": lambda layer: layer.weight[3, 5].fill_(9),
    "data swapped": lambda layer: setattr(layer.weight, "data", torch.randn(600, 700) / 30),
    "replaced": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(600, 700) / 30)),
    "data scaled": lambda layer: layer.weight.data.mul_(2),
    "row of data": lambda layer: layer.weight.data[7].zero_(),
    "column of data": lambda layer: layer.weight.data[:, 7].zero_(),
    "small through NumPy": lambda layer: np.put(layer.bias.detach().numpy(), 11, 5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_noticed(change):
    layer, x = nn.Linear(700, 600), torch.randn(2, 700)
    fast = compiled(layer)
    before = fast(x)
    CHANGES[change](layer)
    assert_close(fast(x), layer(x))
    assert not torch.allclose(before, layer(x))


def test_inference_tensors_as_weights():
    with torch.inference_mode():
        model, x = network(), torch.randn(3, 8)
        fast = compiled(model)
        fast(x)
        model[0].weight[1, 2] = 4
        assert_close(fast(x), model(x))


def test_a_cache_that_is_an_inference_tensor():
    with torch.inference_mode():
        holder = nn.Module()
        holder.cache = nn.Buffer(torch.zeros(600, 700))
        fast = compiled(lambda x: holder.cache.sum() + x)
        for total in range(3):
            holder.cache[3, 5] = total
            assert fast(torch.zeros(())) == total


@pytest.mark.parametrize("cure", ["table", "option", "version"])
def test_one_element_of_a_large_weight_through_data(cure):
    layer = nn.Embedding(600, 700) if cure == "table" else nn.Linear(700, 600)
    x = torch.tensor([3]) if cure == "table" else torch.randn(2, 700)
    fast = compiled(layer, options={"constant_weights": cure != "option"})
    fast(x)
    layer.weight.data[3, 5] = 9
    if cure == "version":
        torch.autograd.graph.increment_version(layer.weight)
    assert_close(fast(x), layer(x))


@pytest.mark.parametrize("period", [1, 10])
def test_weights_that_keep_changing_become_inputs(compiles, period):
    model, x = network(), torch.randn(3, 8)
    fast = compiled(model)
    for call in range(80):
        if call % period == 0:
            model[3].weight.data = torch.randn(4, 16)
        assert_close(fast(x), model(x))
    assert [len(options["params"]) for options in compiles] == [6, 6, 5]
    model[0].bias.add_(1)
    for _ in range(30):
        assert_close(fast(x), model(x))
    assert [len(options["params"]) for options in compiles[3:]] == [0, 6]


def test_instances_share_a_graph_but_not_their_weights(compiles):
    models, x = [network() for _ in range(4)], torch.randn(3, 8)
    pairs = [(model, compiled(model)) for model in models]
    for _ in range(10):
        for model, fast in pairs:
            assert_close(fast(x), model(x))
    assert [len(options["params"]) for options in compiles].count(6) == 4
    assert len(compiles) <= 6


def test_a_deleted_model_takes_its_program_along(compiles):
    model = network()
    compiled(model)(torch.randn(3, 8))
    del model
    gc.collect()
    gc.collect()
    assert compiles[0]["module"]() is None


def test_changed_inputs_and_buffers(compiles):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.total = nn.BatchNorm1d(4), nn.Buffer(torch.zeros(4))

        def forward(self, x, cache):
            cache[1:3] = x[:2]
            self.total.add_(x.sum(0))
            return self.norm(x.mul_(2)) + self.total, cache

    model = Counter()
    fast, caches = compiled(twin := copy.deepcopy(model)), torch.zeros(2, 5, 4).unbind()
    for _ in range(3):
        x = torch.randn(6, 4)
        y = x.clone()
        actual = fast(x, caches[0])
        assert_close((actual, x), (model(y, caches[1]), y))
        assert actual[1] is caches[0]
        assert_close(twin.state_dict(), model.state_dict())
    assert len(compiles) == 1


def test_changed_inputs_that_overlap():
    def function(first, second):
        first.add_(1)
        return second * 2

    ours, theirs = torch.zeros(6), torch.zeros(6)
    assert_close(compiled(function)(ours[:4], ours[2:]), function(theirs[:4], theirs[2:]))
    assert_close(ours, theirs)


def test_results_share_memory_as_in_eager_code():
    def function(x):
        y = x + 1
        return x[1:].T, y, y[0], y.expand(2, 3, 4), x.clone(), y.clone(), *y.split(2), None, 3

    x = torch.randn(3, 4)
    view, y, row, expanded, clone, twin, *_ = check(function, x)
    assert view.data_ptr() == x[1:].data_ptr()
    assert y.data_ptr() == row.data_ptr() == expanded.data_ptr() != twin.data_ptr()
    assert clone.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("dynamic", [False, True])
def test_tensors_are_not_copied_whatever_their_layout(monkeypatch, dynamic):
    def spy(module, inputs):
        runs.append((inputs, results := run(module, inputs)))
        return results

    runs, run = [], tw.Module.run
    monkeypatch.setattr(tw.Module, "run", spy)
    x = torch.randn(2, 3, 6, 5).contiguous(memory_format=torch.channels_last)
    y = check(nn.Conv2d(3, 4, 3), x, dynamic=dynamic)
    ((*_, given), (result,)) = (side.values() for side in runs[0])
    assert given.flags.c_contiguous and given.ctypes.data == x.data_ptr()
    assert result.ctypes.data == y.data_ptr()
    x.resize_(1000)


def test_inputs_with_gaps_repeats_or_nothing():
    x = torch.randn(4, 6)
    for given in (x[:, ::2], x[1].expand(3, 6), x[2, 3], x[:0], x.T[1:]):
        assert_close(compiled(lambda x: x * 2, dynamic=False)(given), given * 2)


def test_as_strided_sees_memory_and_not_axes():
    check(lambda x: (x * 2).as_strided((2, 2), (1, 3), 1) + 1, torch.randn(3, 4).T)
    check(lambda x: (x * 2)[1:].as_strided((2, 2), (1, 3)) + 1, torch.randn(3, 4))


def test_complex_numbers():
    x = torch.randn(3, 4, dtype=torch.complex64)
    check(lambda x, y: x * y, x, x.conj())


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_are_as_near_to_float32_as_eager_ones(dtype, is_autocast):
    model, x = network(), torch.randn(64, 8)
    exact = model(x)
    if not is_autocast:
        model, x = model.to(dtype), x.to(dtype)
    with torch.autocast("cpu", dtype, enabled=is_autocast):
        actual, eager = compiled(model)(x), model(x)
    assert actual.dtype == eager.dtype == dtype
    assert (actual - exact).norm() <= 1.5 * (eager - exact).norm()


def test_random_numbers_are_torchs(compiles):
    def function(x):
        noisy = functional.dropout(x + torch.randn(x.shape), 0.5) + torch.rand_like(x)
        return noisy, torch.multinomial(noisy.softmax(1), 1) + torch.randint(5, (1,))

    fast, x = compiled(function, fullgraph=True), torch.randn(5, 8)
    torch.manual_seed(1)
    expected = function(x), function(x)
    torch.manual_seed(1)
    assert_close((fast(x), fast(x)), expected)


def test_assertions_and_indices_are_checked():
    def function(x):
        torch._assert_async((x != 3).all(), "not three")
        return table(x)

    table = nn.Embedding(5, 3)
    check(function, torch.tensor([4]))
    with pytest.raises(RuntimeError, match="not three"):
        compiled(function)(torch.tensor([3]))
    for index in (5, -1):
        with pytest.raises(tw.Error, match="out of range"):
            compiled(function)(torch.tensor([index]))


def test_threads_and_options(compiles):
    before = torch.get_num_threads()
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            check(network(), torch.randn(3, 8), options={"opt_level": 1})
    finally:
        torch.set_num_threads(before)
    assert [(options["threads"], options["opt_level"]) for options in compiles] == [(1, 1), (2, 1)]


@pytest.mark.skipif(sys.platform != "linux", reason="it is tried only with GNU's OpenMP")
def test_torchs_threads_are_paused_only_for_a_long_run(monkeypatch):
    openmp = importlib.import_module("tilewright.torch_backend.openmp")
    pause, outcomes, threads = openmp._pause, [], torch.get_num_threads()
    monkeypatch.setattr(openmp, "_pause", lambda kind: outcomes.append(pause(kind)))
    x = torch.ones(10**6).exp()
    for seconds in (1e-5, 1):
        openmp.clear_cores(2, seconds)
    assert outcomes == [0]
    assert torch.get_num_threads() == threads and x.log().allclose(torch.ones(()))


def test_calls_from_several_threads():
    model, inputs = network(), torch.randn(40, 3, 8).unbind()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(compiled(model)), inputs))
    assert_close(results, list(map(model, inputs)))


def test_only_calls_that_need_gradients_are_refused():
    model, x = network(), torch.randn(3, 8)
    fast = compiled(model)
    with torch.enable_grad():
        with pytest.raises(tw.Error, match=r"torch\.no_grad\(\) or torch\.inference_mode"):
            fast(x)
        check(torch.no_grad()(lambda x: model(x)), x)
        check(lambda x: model(x).argmax(1), x)
        check(lambda x: x + 1, x)
    assert_close(fast(x), model(x))


@torch._dynamo.config.patch(suppress_errors=True)
def test_refusals_name_their_cause_even_if_dynamo_is_set_to_hide_errors(monkeypatch):
    @torch.library.custom_op("tilewright_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def noise(x):
        return torch.rand_like(x)

    twice.register_fake(torch.empty_like)
    x = torch.randn(3)
    for function, given, options, message in [
        (lambda x: twice(x) + 1, x, {}, r"not supported: tilewright_tests\.twice"),
        (lambda x: x.as_strided((2,), (1,)) + 1, x[::2], {}, "without gaps"),
        (lambda x: torch.cond(x.sum() > 0, noise, noise, (x,)), x, {}, "in a branch"),
        (lambda x: x + 1, x.to("meta"), {}, "device meta"),
        (lambda x: x + 1, x, {"mode": "max-autotune"}, "default back end"),
        (lambda x: x + 1, x, {"options": {"optlevel": 1}}, "Did you mean 'opt_level'"),
        (lambda x: x + 1, x, {"options": {"opt_level": 7}}, "must be 0, 1, 2 or 3"),
        (lambda x: x + 1, x, {"options": {"constant_weights": "no"}}, "True or False"),
    ]:
        torch.compiler.reset()
        with pytest.raises(tw.Error, match=message):
            compiled(function, **options)(given)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(tw.Error, match="-m pip install onnxscript"):
        compiled(lambda x: x + 1)(x)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@torch._dynamo.config.patch(allow_rnn=True)
def test_recurrent_layers(compiles, kind):
    model = kind(6, 5, num_layers=2, bidirectional=True, batch_first=True).eval()
    fast = compiled(model, fullgraph=True)
    for length in (3, 4, 7):
        x = torch.randn(2, length, 6)
        assert_close(fast(x), model(x))
    assert compiles


@pytest.mark.parametrize("is_norm_first", [False, True])
def test_torchs_own_transformer_layer(is_norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=is_norm_first).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) > torch.tensor([[2], [4]])
    check(lambda x: layer(x, src_key_padding_mask=padding), x)
    check(lambda x: layer(x, src_mask=torch.ones(5, 5).triu(1).bool()), x)


def test_generating_text(compiles):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 99}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 99, (1, 5))
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "return_dict_in_generate": True}
    expected = model.generate(prompt, output_logits=True, **options).logits
    model.forward = compiled(model.forward, fullgraph=True)
    assert_close(model.generate(prompt, output_logits=True, **options).logits, expected)
    assert len(compiles) <= 3


@pytest.mark.parametrize("name", pytorch.MODELS)
def test_the_benchmark_models(name):
    pytest.importorskip("diffusers")  # of the benchmark extra
    export = importlib.import_module("benchmarks.export")
    feed = zoo.sample_inputs(name)
    model, inputs = export.network(name, feed), list(map(torch.from_numpy, feed.values()))
    actual, expected = compiled(model, fullgraph=True)(*inputs), model(*inputs)
    assert turns.error([actual.numpy()], [expected.numpy()]) < turns.MOST_ERROR
