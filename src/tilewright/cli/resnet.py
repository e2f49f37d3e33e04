"""ResNet-18 as an ONNX model with seeded weights."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilewright.runtime.memory import Array

IMAGE_SHAPE = (1, 3, 224, 224)
_STAGE_WIDTHS = (64, 128, 256, 512)
_CLASSES = 1000


def seeded_resnet18() -> onnx.ModelProto:
    net = _Network()
    channels = _STAGE_WIDTHS[0]
    x = net.add("Relu", net.convolve("image", IMAGE_SHAPE[1], channels, size=7, stride=2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width in _STAGE_WIDTHS:
        for _ in range(2):
            stride = 1 if width == channels else 2
            shortcut = x if stride == 1 else net.convolve(x, channels, width, 1, stride)
            x = net.add("Relu", net.convolve(x, channels, width, 3, stride))
            x = net.add("Relu", net.add("Add", net.convolve(x, width, width, 3, 1), shortcut))
            channels = width
    x = net.add("Flatten", net.add("GlobalAveragePool", x))
    net.add("Softmax", net.add("Gemm", x, net.filters(_CLASSES, channels), transB=1))
    net.nodes[-1].output[0] = "probabilities"
    image, probabilities = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("image", IMAGE_SHAPE), ("probabilities", (1, _CLASSES)))
    )
    graph = helper.make_graph(net.nodes, "resnet18", [image], [probabilities], net.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


class _Network:
    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def weight(self, values: Array) -> str:
        name = f"weight{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def filters(self, *shape: int) -> str:
        """Scaled so that activations neither vanish nor blow up."""
        values = self.random.standard_normal(shape, np.float32)
        return self.weight(values / math.sqrt(math.prod(shape[1:])))

    def convolve(self, x: str, inputs: int, outputs: int, size: int, stride: int) -> str:
        """A convolution and its batch normalisation."""
        filters = self.filters(outputs, inputs, size, size)
        x = self.add("Conv", x, filters, strides=[stride] * 2, pads=[size // 2] * 4)
        centres = {"scale": 1, "bias": 0, "mean": 0, "variance": 1}
        statistics = (self.random.uniform(c - 0.2, c + 0.2, outputs) for c in centres.values())
        return self.add("BatchNormalization", x, *map(self.weight, statistics))
