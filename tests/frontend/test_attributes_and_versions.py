"""Damaged attributes and versions from the future are refused wherever they stand."""

import onnx
import pytest
from models import Net, parsed
from onnx import AttributeProto, helper

import tilewright as tw
from tilewright.tvm import relay

SIDE = "side () => (float[2] z) { z = Neg(x) }"
NODES = {
    "If": f"y = If<then_branch = {SIDE}, else_branch = {SIDE}>(c)",
    "Loop": """y = Loop<body = step (int64 i, bool b, float[2] s) => (bool d, float[2] t) {
        d = Identity(b) t = Neg(s) }>(n, c, x)""",
    "Scan": """y = Scan<body = step (float s) => (float t) { t = Neg(s) },
        num_scan_inputs = 1>(x)""",
    "SequenceMap": """q = SequenceConstruct(x)
        y = SequenceMap<body = step (float[2] s) => (float[2] t) { t = Neg(s) }>(q)""",
}


def model_of(nodes):
    model = parsed(f"main (float[2] x, bool c, int64 n) => (float y) {{ {nodes} }}")
    model.graph.output[0].ClearField("type")
    return model


def in_function(model):
    inputs, nodes = ["x", "c", "n"], model.graph.node
    model.functions.append(
        helper.make_function("own", "F", inputs, ["y"], nodes, model.opset_import)
    )
    del nodes[:]
    nodes.append(helper.make_node("F", inputs, ["y"], domain="own"))
    model.opset_import.append(helper.make_opsetid("own", 1))
    return model


def in_branch(model):
    side = helper.make_graph(model.graph.node, "side", [], model.graph.output)
    del model.graph.node[:]
    model.graph.node.append(
        helper.make_node("If", ["c"], ["r"], then_branch=side, else_branch=side)
    )
    model.graph.output[0].name = "r"
    return model


def becoming(value):
    return lambda found: found[0].CopyFrom(helper.make_attribute(found[0].name, value))


DAMAGES = {
    "missing": lambda found: found.pop(0),
    "unknown": lambda found: found.append(helper.make_attribute("novel", 1)),
    "twice": lambda found: found.append(found[0]),
    "number": becoming(1),
    "tensor": becoming(helper.make_tensor("t", 1, [], [0])),
    "graphs": lambda found: becoming([found[0].g])(found),
    "untyped": lambda found: found[0].ClearField("type"),
    "reference": lambda found: setattr(found[0], "ref_attr_name", "absent"),
}


@pytest.mark.parametrize("place", [lambda model: model, in_function, in_branch])
@pytest.mark.parametrize("operator", NODES)
def test_nodes_with_subgraphs(operator, place):
    tw.compile(place(model_of(NODES[operator])))
    for damage in DAMAGES.values():
        model = model_of(NODES[operator])
        damage(model.graph.node[-1].attribute)
        with pytest.raises(tw.Error, match=rf"{operator}.*(branch|body|novel)"):
            tw.compile(place(model))


@pytest.mark.parametrize(
    "attribute",
    [
        AttributeProto(name="alpha", type=AttributeProto.FLOAT, f=2),
        AttributeProto(name="beta", type=AttributeProto.FLOAT, i=2),
        AttributeProto(name="beta", f=2),
        AttributeProto(name="beta", type=AttributeProto.FLOAT, ref_attr_name="outer"),
    ],
)
def test_operators_that_onnx_has_no_schema_for(attribute):
    net = Net()
    x = net.input(net.normal(2, 2))
    result = net.FusedGemm(x, x, x, activation="Relu", alpha=1.0, domain="com.microsoft")
    net.nodes[0].attribute.append(attribute)
    with pytest.raises(tw.Error, match=f"its attribute '{attribute.name}'"):
        tw.compile(net.model(result))


@pytest.mark.parametrize("count", [-(2**63), 3, 2**62])
def test_a_split_into_another_number_of_outputs(count):
    with pytest.raises(tw.Error, match="but it has 2 outputs"):
        tw.compile(model_of(f"y, z = Split<num_outputs = {count}>(x)"))


@pytest.mark.parametrize("opset", [30, 99, 2**40])
@pytest.mark.parametrize("domain", ["", "ai.onnx"])
@pytest.mark.parametrize("is_of_function", [False, True])
def test_a_later_opset(opset, domain, is_of_function):
    model = in_function(model_of("y = Relu(x)"))
    entry = (model.functions[0] if is_of_function else model).opset_import[0]
    entry.domain, entry.version = domain, opset
    with pytest.raises(tw.Error, match=f"has opset {opset}, .* up to opset 29"):
        tw.compile(model)


def test_a_later_opset_of_another_domain_matters_only_if_it_is_used():
    model = model_of("y = Gelu(x)")
    model.opset_import.extend([helper.make_opsetid("com.microsoft", 2)])
    model.opset_import.extend([helper.make_opsetid("own", 2**40)])
    tw.compile(model)
    model.graph.node[0].domain = "com.microsoft"
    with pytest.raises(tw.Error, match=r"opset 2 of com\.microsoft"):
        tw.compile(model)


def test_a_later_ir_version():
    model = model_of("y = Relu(x)")
    model.ir_version = onnx.IR_VERSION + 1
    with pytest.warns(UserWarning, match=f"IR version {model.ir_version}"):
        tw.compile(model)


def test_from_onnx_may_be_told_another_opset():
    model = model_of("y = Relu(x)")
    model.opset_import[0].version = 99
    with pytest.raises(tw.Error, match="opset 99"):
        relay.frontend.from_onnx(model)
    assert relay.frontend.from_onnx(model, opset=20)[0]["main"].ret_type.shape == (2,)
