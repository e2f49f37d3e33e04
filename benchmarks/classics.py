"""The networks in ONNX's own `light` test data, with seeded weights in place of constant ones."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"


def with_random_weights(name):
    """The input is renamed to suit the zoo, and the logits become a second output."""
    model = onnx.load(FOLDER / f"{name}.onnx")
    graph, random = model.graph, np.random.default_rng(0)
    given = {tensor.name: tensor for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    factors = {
        node.input[n] for node in nodes if node.op_type == "BatchNormalization" for n in (1, 4)
    }
    for node in (node for node in graph.node if node.op_type == "ConstantOfShape"):
        shape = numpy_helper.to_array(given.pop(node.input[0])).tolist()
        if node.output[0] in factors:
            values = random.uniform(0.6, 1, shape)
        else:
            fan_in = math.prod(shape[1:]) if shape[0] > 1 else shape[-1]
            values = random.standard_normal(shape, np.float32) * (
                1.2 / fan_in**0.5 if shape[1:] else 0.5
            )
        given[node.output[0]] = numpy_helper.from_array(values.astype(np.float32), node.output[0])
    (image,) = (
        value for value in graph.input if value.name not in {t.name for t in graph.initializer}
    )
    for node in nodes:
        node.input[:] = ["pixel_values" if name == image.name else name for name in node.input]
    image.name, outputs = "pixel_values", list(graph.output)
    if nodes[-1].op_type == "Softmax":  # which could hide an error, by saturating
        outputs.append(
            helper.make_tensor_value_info(nodes[-1].input[0], onnx.TensorProto.FLOAT, None)
        )
    graph = helper.make_graph(nodes, name, [image], outputs, given.values())
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=7)
