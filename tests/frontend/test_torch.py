"""PyTorch modules, compiled directly."""

import logging
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from models import Net, assert_close

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("error:Compiling the model")


@pytest.fixture
def torch():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("torch")


def test_onnx_models_take_no_examples():
    net = Net()
    with pytest.raises(tw.Error, match=r"only for a torch\.nn\.Module"):
        tw.compile(net.model(net.Relu(net.input(net.normal(2)))), example_inputs=())


def test_the_compiler_does_not_import_torch():
    code = "import sys, tilewright.compiler.driver; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.full
@pytest.mark.filterwarnings("error")
def test_a_module_is_exported_quietly_in_eval_mode_and_left_as_it_was(torch, capfd):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.ReLU().eval())
    x = torch.randn(3, 4)
    module = tw.compile(model, example_inputs=x)
    assert capfd.readouterr() == ("", "")
    assert [part.training for part in model] == [True, True, True, False]
    assert model[1].num_batches_tracked == 0
    with torch.no_grad():
        expected = model.eval()(x).numpy()
        for parameter in model.parameters():
            parameter.zero_()
    assert_close(module.run({"input": x})["output"], expected)


@pytest.mark.full
@pytest.mark.parametrize("by_keyword", [False, True])
def test_names_and_open_sizes(torch, by_keyword):
    class Mixer(torch.nn.Module):
        def forward(self, add, scale, others, unused=None, *, shift=None):
            return {"sum": add + others[0] * scale, "add": [add - others[1], None, add]}

    x = torch.randn(2, 3)
    examples = {"others": [x, x], "scale": 3.0, "add": x} if by_keyword else (x, 3.0, [x, x])
    names = ["add", "others_0", "others_1"]
    module = tw.compile(Mixer(), example_inputs=examples, shapes=dict.fromkeys(names, (-1, 5)))
    assert [(i.name, i.shape) for i in module.inputs] == [(n, ("add[0]", 5)) for n in names]
    for rows in (1, 7, 0):
        a, b, c = torch.randn(3, rows, 5)
        results = module.run(dict(zip(names, (a, b, c), strict=True)))
        assert list(results) == ["sum", "add_0", "add_2"]
        for actual, expected in zip(results.values(), (a + b * 3, a - c, a), strict=True):
            assert_close(actual, expected.numpy())


@pytest.mark.full
def test_a_dict_as_the_last_argument(torch):
    class Difference(torch.nn.Module):
        def forward(self, pair):
            return pair["z"] - pair["a"]

    z, a = torch.randn(2, 3)
    module = tw.compile(Difference(), example_inputs=({"z": z, "a": a},))
    assert_close(module.run({"pair_a": a, "pair_z": z})["output"], (z - a).numpy())


@pytest.mark.full
def test_mistakes_get_one_short_error(torch, capfd, monkeypatch):
    model, x = torch.nn.Linear(4, 2), torch.randn(3, 4)
    for options, message in [
        ({}, "needs example_inputs"),
        ({"example_inputs": {"x": x}}, r"do not fit forward\(input\)"),
        ({"example_inputs": (x.numpy(),)}, "from_numpy"),
        ({"example_inputs": x.T}, "could not export Linear"),
        ({"example_inputs": x, "shapes": {"inputs": (-1, 4)}}, "Did you mean 'input'"),
        ({"example_inputs": x, "shapes": {"input": (-1,)}}, "needs 2 sizes"),
        ({"example_inputs": x, "shapes": {"input": (3, -1)}}, "axis 1|could not export"),
    ]:
        with pytest.raises(tw.Error, match=message) as caught:
            tw.compile(model, **options)
        assert "\n" not in str(caught.value)
    assert model.training
    assert capfd.readouterr() == ("", "")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(tw.Error, match="-m pip install onnxscript"):
        tw.compile(model, example_inputs=x)


@pytest.mark.full
def test_other_threads_are_heard_during_an_export(torch, capfd, caplog):
    def speak():
        print("printed")
        print("complained", file=sys.stderr)
        logging.getLogger("another").error("logged")
        warnings.warn("warned", stacklevel=1)

    class Interrupted(torch.nn.Module):
        def forward(self, x):
            (thread := threading.Thread(target=speak)).start()
            thread.join()
            return x + 1

    with pytest.warns(UserWarning, match="warned"):
        tw.compile(Interrupted(), example_inputs=torch.randn(2))
    assert capfd.readouterr() == ("printed\n", "complained\n")
    assert "logged" in caplog.text


@pytest.mark.full
def test_threads_compile_at_once_and_leave_the_process_as_it_was(torch):
    def state():
        filters = list(warnings.filters), logging.getLogger("torch").handlers[0].filters[:]
        return sys.stdout, sys.stderr, filters, logging.root.manager.disable

    def compiled(model):
        return tw.compile(model, example_inputs=x)

    nn, x = torch.nn, torch.randn(3, 4)
    models = [nn.Sequential(nn.Linear(4, size), nn.Dropout()) for size in (2, 5)] * 2
    compiled(models[0])  # whose imports add filters of their own
    before = state()
    with ThreadPoolExecutor(4) as pool:
        modules = list(pool.map(compiled, models))
    assert state() == before
    assert all(part.training for model in models for part in model)
    for model, module in zip(models, modules, strict=True):
        assert_close(module.run({"input": x})["output"], model.eval()(x).detach().numpy())


@pytest.mark.full
def test_a_module_over_two_gigabytes(torch):
    table = torch.zeros(2**19 + 8, 1024)
    table[-1] = torch.arange(1024)
    tokens = torch.tensor([0, len(table) - 1])
    module = tw.compile(torch.nn.Embedding.from_pretrained(table), example_inputs=tokens)
    assert_close(module.run({"input": tokens})["output"], table[tokens].numpy())
