"""The zoo's quantised models, made from its float ones with ONNX Runtime's tools."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

_CALIBRATION_IMAGES = 8


class _Noise(quantization.CalibrationDataReader):
    """Like the benchmark's own input, which is not among them."""

    def __init__(self):
        shape = (_CALIBRATION_IMAGES, 1, 3, 224, 224)
        self._images = iter(np.random.default_rng(1).standard_normal(shape, np.float32))

    def get_next(self):
        return next(({"pixel_values": image} for image in self._images), None)


def statically(source, path, *, reduce_range):
    with TemporaryDirectory() as folder:
        result = Path(folder, "model.onnx")
        quantization.quantize_static(
            source,
            result,
            _Noise(),
            per_channel=True,
            reduce_range=reduce_range,
            activation_type=quantization.QuantType.QUInt8,
        )
        path.write_bytes(result.read_bytes())


def dynamically(source, path):
    """ONNX cannot infer the types of what ONNX Runtime's own operators give."""
    with TemporaryDirectory() as folder:
        result = Path(folder, "model.onnx")
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(source, result, extra_options=options)
        path.write_bytes(result.read_bytes())


def weights_only(source, path, *, accuracy_level):
    model = _with_plain_matmuls(onnx.load(source))
    quantiser = MatMulNBitsQuantizer(model, block_size=32, accuracy_level=accuracy_level)
    quantiser.process()
    onnx.save(quantiser.model.model, path, format="protobuf")


def _with_plain_matmuls(model):
    """The quantiser passes over a Gemm, and over a MatMul whose weights are transposed first."""
    weights, nodes = {tensor.name: tensor for tensor in model.graph.initializer}, []
    for node in model.graph.node:
        if node.op_type == "Gemm":
            assert not any(a.i for a in node.attribute if a.name.startswith("trans"))
            product = f"{node.name}/product"
            nodes.append(helper.make_node("MatMul", node.input[:2], [product], product))
            nodes.append(helper.make_node("Add", [product, node.input[2]], node.output, node.name))
        elif node.op_type == "Transpose" and node.input[0] in weights:
            flipped = numpy_helper.to_array(weights[node.input[0]]).T
            model.graph.initializer.append(numpy_helper.from_array(flipped, node.output[0]))
        else:
            nodes.append(node)
    graph = model.graph
    graph.CopyFrom(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    )
    return model
