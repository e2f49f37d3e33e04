"""Products of narrow factors at awkward sizes, with NumPy's exact results for them."""

import numpy as np
from models import Net, reference

CONVOLUTIONS = [
    ((2, 3, 15, 14), (21, 3, 5, 5), {"strides": [2, 2], "pads": [2, 1, 2, 2]}),
    ((1, 24, 9, 11), (40, 24, 3, 3), {"pads": [1] * 4, "dilations": [1, 2]}),
    ((1, 26, 6, 7), (18, 13, 2, 3), {"group": 2, "pads": [0, 1, 1, 0]}),
    ((1, 36, 8, 9), (19, 36, 1, 1), {"strides": [2, 1]}),
    ((1, 19, 5, 5), (70, 19, 1, 1), {}),
    ((1, 35, 9, 9), (35, 1, 3, 3), {"group": 35, "pads": [1] * 4}),
]


def codes(net, dtype, *shape, bound=None):
    """A third of them are extremes, on which a saturating instruction goes wrong."""
    limits = np.iinfo(dtype)
    least, greatest = (limits.min, limits.max) if bound is None else (-bound, bound)
    values = net.random.integers(least, greatest, shape, dtype, endpoint=True)
    extremes = net.random.choice(np.array([least, greatest], dtype), shape)
    return np.where(net.random.random(shape) < 1 / 3, extremes, values)


def integer_model(left="uint8", right="int8", bound=None, convolutions=CONVOLUTIONS):
    """The model, its feed and its exact results, which come from the same network in floats."""
    net, exact, outputs = Net(21), Net(21), []

    def add(operator, x, weight, weight_zero, shape=None, *, is_open=False, **options):
        zero = codes(net, left)
        operands = net.input(x, shape), net.input(weight) if is_open else weight
        zeros = net.input(zero) if shape else zero, weight_zero
        outputs.append(getattr(net, f"{operator}Integer")(*operands, *zeros, **options))
        factors = np.float32(x) - zero, np.float32(weight) - weight_zero
        getattr(exact, operator)(exact.input(factors[0]), factors[1], **options)

    def weights(*shape):
        return codes(net, right, *shape, bound=bound)

    def zeros(*shape):
        return np.zeros(shape, right) if right == "int8" else codes(net, right, *shape)

    add("MatMul", codes(net, left, 2, 13, 132), weights(132, 83), zeros(83), ("a", "b", 132))
    add("MatMul", codes(net, left, 29, 45), weights(45, 7), zeros())
    add("MatMul", codes(net, left, 2, 5, 19), weights(2, 19, 33), zeros(), is_open=True)
    for shape, filters, options in convolutions:
        add("Conv", codes(net, left, *shape), weights(*filters), zeros(), **options)
    results = reference(exact.model(*(node.output[0] for node in exact.nodes)), exact.feed)
    assert all(np.abs(result).max() < 2**24 for result in results.values())
    expected = dict(zip(outputs, map(np.int32, results.values()), strict=True))
    return net.model(*outputs), net.feed, expected


def bfloat16_model():
    """Its factors lose nothing to rounding, so it must give what float32 gives."""
    net = Net()

    def values(*shape):
        return np.float32(net.random.integers(-100, 100, shape) / 64)

    outputs = [
        net.MatMul(net.input(values(2, 13, 130), ("a", "b", 130)), values(130, 83)),
        net.MatMul(net.Transpose(net.input(values(45, 29))), values(45, 7)),
        net.MatMul(net.input(values(2, 5, 3), (2, 5, "c")), net.input(values(3, 33), ("c", 33))),
        *(net.Conv(net.input(values(*x)), values(*w), **more) for x, w, more in CONVOLUTIONS),
    ]
    return net.model(*outputs), net.feed
