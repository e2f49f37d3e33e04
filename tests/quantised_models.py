"""A small network, quantised by ONNX Runtime's tools in each of their forms."""

import logging

import onnx
from models import Net, reference, relative_error
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType


def float_network(folder):
    net = Net(19)
    # With this many images, the codes that two engines round differently average out.
    x = net.input(net.normal(128, 3, 18, 17), ("batch", 3, 18, 17), name="image")

    def convolve(x, outputs, inputs, size, **options):
        weight = net.normal(outputs, inputs, size, size, scale=(inputs * size**2) ** -0.5)
        return net.Conv(x, weight, net.normal(outputs, scale=0.1), pads=[size // 2] * 4, **options)

    y = net.MaxPool(net.Relu(convolve(x, 24, 3, 3)), kernel_shape=[3, 3], pads=[1] * 4)
    inner = net.Relu(convolve(convolve(y, 40, 24, 1), 40, 1, 3, group=40))
    y = net.Relu(net.Add(convolve(inner, 36, 40, 3), convolve(y, 36, 24, 1)))
    y = net.Add(convolve(y, 36, 36, 1), y)
    y = net.Concat(net.Mul(y, net.Sigmoid(y)), net.LeakyRelu(y, alpha=0.2), axis=1)
    y = net.GlobalAveragePool(net.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2]))
    y = net.Gemm(net.Flatten(y), net.normal(33, 72, scale=0.2), net.normal(33), transB=1)
    y = net.MatMul(y, net.normal(33, 10, scale=0.2))
    return saved_for_quantising(net, y, folder), net.feed


def saved_for_quantising(net, output, folder):
    """The tools need every tensor's type."""
    onnx.save(onnx.shape_inference.infer_shapes(net.model(output)), folder / "float.onnx")
    return folder / "float.onnx"


class _Once(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self._feeds = [feed]

    def get_next(self):
        return self._feeds.pop() if self._feeds else None


def quantised_network(folder, *settings, **options):
    """The paths of the quantised model and of the float one, and a feed."""
    original, feed = float_network(folder)
    return quantised(original, feed, *settings, **options), original, feed


def quantised(original, feed, form, activations="uint8", weights="int8", **options):
    path = original.with_name("quantised.onnx")
    types = {"uint8": QuantType.QUInt8, "int8": QuantType.QInt8}
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            quantization.quantize_dynamic(original, path, weight_type=types[weights], **options)
        else:
            options |= {"activation_type": types[activations], "weight_type": types[weights]}
            quantization.quantize_static(original, path, _Once(feed), QuantFormat[form], **options)
    finally:
        logging.disable(logging.NOTSET)
    return path


def with_unsigned_weights(path):
    """The same sums, in a form that ONNX Runtime cannot saturate on a CPU without VNNI."""
    model = onnx.load(path)
    products = [node for node in model.graph.node if node.op_type.endswith("Integer")]
    weights_and_zeros = {name for node in products for name in node.input[1::2]}
    for tensor in model.graph.initializer:
        if tensor.name in weights_and_zeros and tensor.data_type == onnx.TensorProto.INT8:
            shifted = numpy_helper.to_array(tensor).astype("int16") + 128
            tensor.CopyFrom(numpy_helper.from_array(shifted.astype("uint8"), tensor.name))
    return model


def assert_loses_what_onnx_runtime_loses(outputs, path, original, feed):
    """Against the float model, the errors are of one size, and mostly they are the same errors."""
    (ours,) = outputs.values()
    (theirs,) = reference(with_unsigned_weights(path), feed).values()
    (exact,) = reference(original, feed).values()
    loss = relative_error(theirs, exact)
    assert 0.98 * loss < relative_error(ours, exact) < 1.02 * loss
    assert relative_error(ours, theirs) < 0.5 * loss
