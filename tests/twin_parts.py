"""The pieces that tiny twins of deployed files share, as exporters write them."""

import numpy as np
from onnx import TensorProto

FLOAT, INT32, INT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
MICROSOFT = {"domain": "com.microsoft"}


def declare(net, name, dtype, *shape):
    return net.input(np.zeros((), dtype), shape, name)


def weights(net, *shape, fan_in):
    return net.normal(*shape, scale=fan_in**-0.5)


def convolve(net, x, inputs, outputs, *window, **options):
    filters = weights(net, outputs, inputs, *window, fan_in=inputs * np.prod(window))
    return net.Conv(x, filters, net.normal(outputs, scale=0.1), **options)


def size(net, x, axis):
    return net.Gather(net.Shape(x), axis)


def shape(net, *sizes):
    parts = (net.Unsqueeze(each, [0]) if isinstance(each, str) else [each] for each in sizes)
    return net.Concat(*parts, axis=0)


def gelu(net, x):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)
