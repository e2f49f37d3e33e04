"""What a random graph grows by. Each step adds nodes that read `x`, and names their result.

One that does not suit `x` may fail in any way. Steps that jump, such as comparisons, are given only
exact values, which no rounding can tip over.
"""

import math
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33)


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


def is_no_images_of_no_pixels(x):
    """ONNX Runtime refuses to pool along an empty axis, unless the batch is empty too. We may
    refuse that as well, or most networks for images would need a second program for it."""
    return x.shape[:1] == (0,) and 0 in x.shape[2:]


def pool(g, net, x):
    g.distrust(is_no_images_of_no_pixels, x)
    window = g.window(x)
    window["ceil_mode"] = int(g.chance.random() < 0.25)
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
    return net.MatMul(net.Softmax(net.Add(scores, net.normal(x.steady_shape[-2]))), x.name)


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
    assert all(a.std(-1).min() > 0.05 for a in x.arrays.values() if a.size)
    return net.LayerNormalization(x.name, net.normal(width), net.normal(width))


def size_of(net, x, axis):
    return net.Gather(net.Shape(x.name), [axis])


def against_another(g, net, x):
    operands = g.chance.sample([x.name, g.other(x).name], 2)
    return getattr(net, g.chance.choice(("Add", "Mul", "Sub", "Max", "Sum", "Mean")))(*operands)


def against_last_row(g, net, x):
    row = net.Slice(g.chance.choice((x, g.other(x))).name, [-1], [2**63 - 1], [g.axis(x)])
    return getattr(net, g.chance.choice(("Add", "Mul")))(x.name, row)


def is_unchecked_join(axis, first, second):
    """The standard demands equal sizes beside the axis, but ONNX Runtime checks no empty input.

    That has a meaning where such an input has no length and the other has elements. Otherwise its
    result is partly uninitialised, or is empty and has sizes that depend on the inputs' order.
    """
    if not -first.ndim <= axis < first.ndim or first.ndim != second.ndim:
        return False
    if np.array_equal(np.delete(first.shape, axis), np.delete(second.shape, axis)):
        return False
    return not any(a.size and not b.shape[axis] for a, b in ((first, second), (second, first)))


def joined_with_another(g, net, x):
    other, axis = g.other(x), g.axis(x)
    g.distrust(partial(is_unchecked_join, axis), x, other)
    return net.Concat(x.name, other.name, axis=axis)


def product_with_another(g, net, x):
    other = g.other(x)
    order = [*range(other.rank - 2), other.rank - 1, other.rank - 2]
    return net.MatMul(x.name, net.Transpose(net.Tanh(other.name), perm=order))


def shaped_like_another(g, net, x):
    shape = net.Shape(g.other(x).name)
    if g.chance.random() < 0.6:
        return net.Expand(x.name, shape)
    return net.Reshape(x.name, shape, allowzero=g.chance.randrange(2))


def cut_like_another(g, net, x):
    axis = g.axis(x)
    return net.Slice(x.name, [0], size_of(net, g.other(x), axis), [axis])


def subgraph(net, text):
    """Each `@` becomes a prefix that the names of no other node's graphs have."""
    return onnx.parser.parse_graph(text.replace("@", f"inner{len(net.nodes)}_"))


def branch_on_size(g, net, x):
    """The first is how PyTorch exports `squeeze(dim)`."""
    axis = g.axis(x)
    test, lowering = g.chance.choice(
        ((net.Equal, "Squeeze"), (net.Greater, "ReduceSum<keepdims=0>"))
    )
    lower, same = (
        subgraph(net, f"side () => (float[] @y) {{ @y = {node} }}")
        for node in (f"{lowering}({x.name}, {net.constant([axis])})", f"Neg({x.name})")
    )
    return net.If(test(size_of(net, x, axis), [1]), then_branch=lower, else_branch=same)


def is_invalid_body(update, first, second):
    """We refuse it even in a loop of no iterations, where ONNX Runtime does not look at it."""
    try:
        update([first, second])
    except ValueError:
        return True
    return False


def loop(g, net, x):
    """Its state may change shape, by broadcasting or by growing."""
    other, axis = g.other(x), g.axis(x)
    joining = f"Concat<axis={axis}>(@bent, {other.name})"
    update = g.chance.choice((f"Add(@bent, {other.name})", joining, "Neg(@bent)"))
    if update is joining:
        g.distrust(partial(is_unchecked_join, axis), x, other)
        g.distrust(partial(is_invalid_body, partial(np.concatenate, axis=axis)), x, other)
    elif other.name in update:
        g.distrust(partial(is_invalid_body, sum), x, other)
    body = f"""body (int64 @count, bool @go, float[] @state) => (bool @again, float[] @next) {{
        @again = Identity(@go)
        @bent = Tanh(@state)
        @next = {update}
    }}"""
    trips = np.int64(g.chance.randrange(4))
    if g.chance.random() < 0.6:
        trips = net.Squeeze(net.Min(size_of(net, x, g.axis(x)), [3]))
    return net.Loop(trips, np.array(True), x.name, body=subgraph(net, body))


def resize_like_another(g, net, x):
    other = g.other(x)
    assert x.rank == other.rank == 4
    have, want = (net.Cast(net.Shape(v.name, start=2), to=TensorProto.FLOAT) for v in (x, other))
    ratios = net.Div(net.Mul(want, g.chance.choice((1.0, 2.0))), have)
    scales = net.Concat(np.float32([1, 1]), ratios, axis=0)
    return net.Resize(x.name, None, scales, mode=g.chance.choice(("nearest", "linear")))


def through_a_sequence(g, net, x):
    length, keeps = g.chance.choice(((None, 0), (None, 1), (np.int64(2), 1)))
    pieces = net.SplitToSequence(x.name, length, axis=g.axis(x), keepdims=keeps)
    return net.ConcatFromSequence(pieces, axis=g.axis(x), new_axis=1 - keeps)


def with_a_default(g, net, x):
    shape = [g.chance.choice((1, size)) for size in x.steady_shape]
    return getattr(net, g.chance.choice(("Add", "Mul")))(x.name, g.default(shape))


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
# Those whose work lies in the sizes.
SIZE_STEPS = [
    *[(against_another, False)] * 3,
    *[(step, False) for step in (against_last_row, product_with_another, branch_on_size, loop)],
    *[(step, False) for step in (resize_like_another, with_a_default)],
    *[(step, True) for step in (shaped_like_another, shaped_like_another, cut_like_another)],
    *[(step, True) for step in (joined_with_another, through_a_sequence)],
    (lambda g, net, x: net.Squeeze(x.name), True),
]
