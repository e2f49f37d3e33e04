"""Fallbacks, defaults, varying ranks, sequences and random operators behind TVM's interface."""

import pytest
from models import assert_close, floats, reference
from varied_models import assert_draws_like, drawing, flexible, structured

import tilewright as tw
from tilewright import tvm
from tilewright.tvm import relay
from tilewright.tvm.contrib import graph_executor


def executors(module):
    """As built, as exported, and from the three pieces."""
    library = relay.build(module, "llvm")
    library.export_library("whole.so")
    for whole in (library, tvm.runtime.load_module("whole.so")):
        yield graph_executor.GraphModule(whole["default"](tvm.cpu()))
    graph, code, weights = library
    code.export_library("code.so")
    executor = graph_executor.create(graph, tvm.runtime.load_module("code.so"), tvm.cpu())
    executor.load_params(relay.save_param_dict(weights))
    yield executor


def outputs(executor, feed):
    executor.run(**feed)
    return [executor.get_output(number).numpy() for number in range(executor.get_num_outputs())]


def test_any_sizes_broadcast():
    x, y = (relay.var(name, shape=(relay.Any(), 8)) for name in "xy")
    weight = floats(5, 8)
    for executor in executors(tvm.IRModule.from_expr(relay.nn.dense(x + y, relay.const(weight)))):
        for a, b in ((3, 3), (1, 4), (4, 1)):
            feed = {"x": floats(a, 8), "y": floats(b, 8)}
            assert_close(*outputs(executor, feed), (feed["x"] + feed["y"]) @ weight.T)


def test_an_onnx_model_with_unequal_sizes_and_a_default():
    model, feeds = flexible()
    del model.graph.output[1]
    for executor in executors(relay.frontend.from_onnx(model)[0]):
        for feed in feeds:
            assert_close(outputs(executor, feed), list(reference(model, feed).values()))


def test_each_run_draws_afresh():
    model, feeds = drawing()
    expected = list(map(tw.compile(model).run, feeds))
    for executor in executors(relay.frontend.from_onnx(model)[0]):
        runs = [dict(zip(expected[0], outputs(executor, feed), strict=True)) for feed in feeds]
        assert_draws_like(runs, expected)


def test_what_relay_cannot_express_is_refused():
    model, _ = structured()
    with pytest.raises(tw.Error, match="only tensors"):
        relay.frontend.from_onnx(model)
    tw.compile(model).save("model.tw")
    with pytest.raises(tw.Error, match="only tensors"):
        tvm.runtime.load_module("model.tw")["default"](tvm.cpu())
    model, feeds = flexible()
    library = relay.build(relay.frontend.from_onnx(model)[0], "llvm")
    with pytest.raises(tw.Error, match=r"whether found\[1\] == 1 must be known"):
        library["default"](tvm.cpu()).run(**feeds[0])
