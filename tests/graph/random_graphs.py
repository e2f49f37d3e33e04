"""A seeded generator of graphs with awkward shapes, mixed types and shared values.

It runs each node in ONNX Runtime as it goes, so it knows every shape and keeps only valid nodes.
Steps that jump, such as comparisons, are given only exact values, which no rounding can tip over.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
from models import Net, reference
from onnx import TensorProto

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33)
MOST_ELEMENTS = 40_000


@dataclass
class Value:
    name: str
    array: np.ndarray
    is_exact: bool

    @property
    def shape(self):
        return self.array.shape

    @property
    def rank(self):
        return self.array.ndim


class Generator:
    def __init__(self, seed):
        self.net, self.chance = Net(19, seed), random.Random(seed)
        self.values = []
        shape = self.chance.choices(SIZES, k=self.chance.choice((1, 2, 3, 3, 4, 4, 4)))
        while math.prod(shape) > MOST_ELEMENTS // 4:
            shape[shape.index(max(shape))] = 3
        has_open_size = self.chance.random() < 0.25
        for _ in range(2):
            array = self.net.normal(*shape)
            declared = ["n", *shape[1:]] if has_open_size else shape
            self.values.append(Value(self.net.input(array, declared), array, True))

    def outputs(self, length):
        for _ in range(6 * length):
            if len(self.values) < length + 2:
                self.grow()
        made = self.values[2:]
        chosen = [*made[-1:], *self.chance.sample(made, min(len(made), 2))]
        return list(dict.fromkeys(value.name for value in chosen))

    def grow(self):
        net, (step, keeps_exact) = self.net, self.chance.choice(STEPS)
        x = self.chance.choice(self.values[-3:])
        node_count, self.read = len(net.nodes), [x]
        try:
            name = step(self, net, x)
            array = reference(net.model(name), net.feed)[name]
        except Exception:  # the step does not suit this value
            array = None
        # Tiny results are mostly cancellation, and huge ones swamp what follows.
        if array is None or array.size > MOST_ELEMENTS or not 0.05 < abs(array).max(initial=0) < 30:
            del net.nodes[node_count:]
        else:
            is_exact = keeps_exact and all(value.is_exact for value in self.read)
            self.values.append(Value(name, array, is_exact))

    def axis(self, x):
        return self.chance.randrange(-x.rank, x.rank)

    def partner(self, x):
        """Another tensor that broadcasts with `x`."""
        if self.chance.random() < 0.5:
            self.read.append(self.chance.choice([v for v in self.values if v.shape == x.shape]))
            return self.read[-1].name
        shape = [self.chance.choice((1, size)) for size in x.shape]
        return self.net.normal(*shape[self.chance.randint(0, x.rank) :])

    def exact(self, x):
        assert x.is_exact
        return x.name

    def window(self, x):
        rank, choose = x.rank - 2, self.chance.choices
        taps = choose((1, 2, 3, 3), k=rank)
        pads = [self.chance.randrange(size) for size in 2 * taps]
        return {"kernel_shape": taps, "strides": choose((1, 1, 2), k=rank), "pads": pads}

    def weights(self, *shape, fan_in):
        array = self.net.normal(*shape, scale=fan_in**-0.5)
        return self.net.input(array) if self.chance.random() < 0.15 else array


def unary(g, net, x):
    names = (
        "Relu",
        "Tanh",
        "Sigmoid",
        "Neg",
        "Abs",
        "Erf",
        "LeakyRelu",
        "Softplus",
        "HardSwish",
        "Elu",
    )
    return getattr(net, g.chance.choice(names))(x.name)


def binary(g, net, x):
    operands = g.chance.sample([x.name, g.partner(x)], 2)
    return getattr(net, g.chance.choice(("Add", "Add", "Mul", "Mul", "Sub", "Max", "Min")))(
        *operands
    )


def convolution(g, net, x):
    channels, window = x.shape[1], g.window(x)
    groups = g.chance.choice([n for n in (1, 1, 2, channels) if channels % n == 0])
    outputs, taps = groups * g.chance.choice((1, 1, 3, 16)), window["kernel_shape"]
    weights = g.weights(
        outputs, channels // groups, *taps, fan_in=channels // groups * math.prod(taps)
    )
    return net.Conv(x.name, weights, net.normal(outputs), group=groups, **window)


def transposed_convolution(g, net, x):
    window = g.window(x)
    weights = g.weights(
        x.shape[1], g.chance.choice(SIZES), *window["kernel_shape"], fan_in=x.shape[1]
    )
    return net.ConvTranspose(x.name, weights, **window)


def pool(g, net, x):
    window = g.window(x)
    assert all(size >= taps for size, taps in zip(x.shape[2:], window["kernel_shape"], strict=True))
    if g.chance.random() < 0.5:
        return net.MaxPool(x.name, **window)
    return net.AveragePool(x.name, count_include_pad=g.chance.randrange(2), **window)


def batch_norm(g, net, x):
    scale, bias, mean, variance = (net.normal(x.shape[1]) for _ in range(4))
    scale = abs(scale) if g.chance.random() < 0.7 else scale
    return net.BatchNormalization(x.name, scale, bias, mean, abs(variance) + 0.5)


def matmul(g, net, x):
    depth = x.shape[-1]
    return net.MatMul(x.name, g.weights(depth, g.chance.choice(SIZES), fan_in=depth))


def attention(g, net, x):
    keys = net.Transpose(x.name, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    scores = net.Div(net.MatMul(net.Tanh(x.name), keys), float(x.shape[-1]))
    return net.MatMul(net.Softmax(net.Add(scores, net.normal(x.shape[-2]))), x.name)


def reshape(g, net, x):
    axis = g.chance.randrange(x.rank)
    factor = g.chance.choice([n for n in range(1, 9) if x.shape[axis] % n == 0])
    if g.chance.random() < 0.5 and x.rank < 5:
        return net.Reshape(x.name, [*[0] * axis, factor, -1, *x.shape[axis + 1 :]])
    return net.Reshape(x.name, [*[0] * axis, -1, *x.shape[axis + 2 :]])


def reduction(g, net, x):
    name = g.chance.choice(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"))
    axes = g.chance.sample(range(x.rank), g.chance.randint(1, min(x.rank, 2)))
    return getattr(net, name)(x.name, axes, keepdims=int(x.rank < 3 or g.chance.random() < 0.6))


def slice_(g, net, x):
    ends = g.chance.choices((-99, -2, -1, 0, 1, 3, 99), k=2)
    return net.Slice(x.name, ends[:1], ends[1:], [g.axis(x)], [g.chance.choice((1, 1, 2, -1, -3))])


def pad(g, net, x):
    mode = g.chance.choice(("constant", "constant", "edge", "reflect"))
    value = g.chance.choice((0.0, 0.5)) if mode == "constant" else None
    return net.Pad(x.name, g.chance.choices((0, 1, 2), k=2), value, [g.axis(x)], mode=mode)


def gather(g, net, x):
    axis = g.axis(x)
    indices = net.random.integers(-x.shape[axis], x.shape[axis], g.chance.choice(SIZES))
    return net.Gather(x.name, net.input(indices) if g.chance.random() < 0.5 else indices, axis=axis)


def through_integers(g, net, x):
    kind = g.chance.choice((TensorProto.INT32, TensorProto.INT64))
    whole = net.Cast(net.Mul(g.exact(x), 4.0), to=kind)
    other = net.CastLike(np.int64(g.chance.choice((-3, 2, 5))), whole)
    result = getattr(net, g.chance.choice(("Div", "Mod", "Add", "Max")))(whole, other)
    return net.Cast(result, to=TensorProto.FLOAT)


def resize(g, net, x):
    scales = np.float32([1, 1, *g.chance.choices((1, 2, 1.5, 0.75), k=x.rank - 2)])
    assert x.rank == 4 and all(size > 1 for size in x.shape[2:])
    return net.Resize(x.name, None, scales, mode=g.chance.choice(("nearest", "linear")))


def top(g, net, x):
    axis = g.axis(x)
    return net.TopK(x.name, [g.chance.randint(1, x.shape[axis])], axis=axis, outputs=2)[0]


def compress(g, net, x):
    axis = g.axis(x)
    return net.Compress(x.name, net.input(net.normal(x.shape[axis]) > -0.5), axis=axis)


def layer_norm(g, net, x):
    width = x.shape[-1]
    assert x.array.std(-1).min() > 0.05
    return net.LayerNormalization(x.name, net.normal(width), net.normal(width))


# Each with whether it keeps exact values exact.
STEPS = [
    *[(unary, False), (binary, False), (convolution, False)] * 3,
    *[(lambda g, net, x: net.Transpose(x.name, perm=g.chance.sample(range(x.rank), x.rank)), True)]
    * 2,
    *[(step, False) for step in (transposed_convolution, pool, batch_norm, matmul, attention)],
    *[(step, False) for step in (reduction, resize, layer_norm)],
    *[
        (step, True)
        for step in (reshape, reshape, slice_, pad, gather, through_integers, top, compress)
    ],
    (lambda g, net, x: net.Concat(x.name, net.Neg(x.name), x.name, axis=g.axis(x)), True),
    (lambda g, net, x: net.Where(net.Less(g.exact(x), 0.25), g.partner(x), x.name), True),
    (
        lambda g, net, x: net.Cast(net.Cast(net.Floor(g.exact(x)), to=TensorProto.FLOAT16), to=1),
        True,
    ),
    (lambda g, net, x: net.Softmax(x.name, axis=g.axis(x)), False),
    (lambda g, net, x: net.CumSum(x.name, np.int64(g.axis(x))), False),
    (lambda g, net, x: net.Clip(x.name, -0.5, 1.5), True),
    (
        lambda g, net, x: net.Expand(
            x.name, [g.chance.choice((1, 3)) if n == 1 else 1 for n in x.shape]
        ),
        True,
    ),
]
