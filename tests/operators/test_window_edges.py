"""Seeded random windows in one to three dimensions, and the operators that undo them."""

import numpy as np
import pytest
from models import Net, assert_close, assert_same, reference, steps

import tilewright as tw

SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(3, 36))]


def draw(net, least, most, count):
    return net.random.integers(least, most + 1, count).tolist()


def random_window(seed, channels=None):
    """A net, its input, and attributes. Every other input has open sizes."""
    net, rank = Net(opset=22, seed=seed), seed % 3 + 1
    kernel = draw(net, 1, 4 if rank < 3 else 3, rank)
    window = {"kernel_shape": kernel, "strides": draw(net, 1, 3, rank), "dilations": [1] * rank}
    padding = net.random.choice(["pads"] * 4 + ["VALID", "SAME_UPPER", "SAME_LOWER"])
    if not padding.startswith("SAME"):  # which ONNX Runtime does not combine with dilations
        window["dilations"] = draw(net, 1, 3, rank)
    else:  # nor with gaps between windows
        window["strides"] = list(map(min, window["strides"], kernel))
    if padding == "pads":
        window["pads"] = [int(net.random.integers(size)) for size in kernel * 2]
    else:
        window["auto_pad"] = str(padding)
    sides = zip(kernel, window["dilations"], draw(net, 0, 5, rank), strict=True)
    shape = (2, channels or draw(net, 1, 19, 1)[0], *(k * d + more for k, d, more in sides))
    declared = ("n", shape[1], *"abc"[:rank]) if seed % 2 else shape
    return net, net.input(net.normal(*shape), declared), window


@pytest.mark.parametrize("seed", SEEDS)
def test_convolution(seed):
    net, x, window = random_window(seed, channels=6)
    groups = int(net.random.choice([1, 2, 6]))
    weight = net.normal(groups * 3, 6 // groups, *window["kernel_shape"])
    net.check(net.Conv(x, weight, net.normal(groups * 3), group=groups, **window))


@pytest.mark.parametrize("seed", SEEDS)
def test_transposed_convolution(seed):
    net, x, window = random_window(seed, channels=6)
    groups, outputs = int(net.random.choice([1, 2, 6])), draw(net, 1, 5, 1)[0]
    weight = net.normal(6, outputs, *window["kernel_shape"])
    weight = net.input(weight) if seed % 4 == 2 else weight
    window["output_padding"] = [int(net.random.integers(step)) for step in window["strides"]]
    if seed % 5 < 2:
        sides = zip(net.feed[x].shape[2:], window["strides"], strict=True)
        window["output_shape"] = [(size - 1) * stride + 1 for size, stride in sides]
    net.check(net.ConvTranspose(x, weight, net.normal(groups * outputs), group=groups, **window))


@pytest.mark.parametrize("seed", SEEDS)
def test_pools(seed):
    net, x, window = random_window(seed)
    window["ceil_mode"] = int("pads" in window and seed % 4 != 3)
    net.check(
        *net.MaxPool(x, outputs=2, storage_order=seed // 3 % 2, **window),
        net.AveragePool(x, **window),
        net.AveragePool(x, count_include_pad=1, **window),
        net.LpPool(x, p=seed % 4 + 1, **window),
    )


def test_the_overhang_of_ceil_mode_is_not_padding():
    net = Net()
    x = net.input(np.ones((1, 1, 6), np.float32))
    y = net.AveragePool(x, kernel_shape=[3], strides=[2], ceil_mode=1, count_include_pad=1)
    assert net.check(y).run(net.feed)[y].tolist() == [[[1, 1, 1]]]


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_a_pad_is_not_folded_into_a_pool(pool):
    net = Net()
    padded = net.Pad(net.input(-1 - abs(net.normal(1, 5, 6, 7))), [0, 0, 1, 2, 0, 0, 2, 1])
    net.check(
        getattr(net, pool)(
            padded, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 0, 1], ceil_mode=1
        )
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integer_peaks_and_their_first_positions(dtype):
    net = Net()
    x = net.input((net.random.integers(0, 3, (2, 3, 7, 6)) + np.iinfo(dtype).min + 1).astype(dtype))
    net.check(*net.MaxPool(x, outputs=2, kernel_shape=[3, 2], pads=[1, 1, 0, 1]))


@pytest.mark.parametrize("has_shape", [False, True])
def test_unpooling_overlapping_windows(has_shape):
    net, window = Net(), {"kernel_shape": [3, 3], "strides": [2, 2]}
    x = net.input(net.normal(2, 3, 7 + has_shape, 9), ("n", 3, "h", "w"))
    peaks, positions = net.MaxPool(x, outputs=2, **window)
    net.check(net.MaxUnpool(peaks, positions, *[net.Shape(x)] * has_shape, **window))


def test_unpooling_checks_its_indices():
    net = Net()
    y = net.MaxUnpool(net.normal(1, 1, 2), net.input([[[0, 4]]]), kernel_shape=[2], strides=[2])
    with pytest.raises(tw.Error, match="out of range"):
        tw.compile(net.model(y)).run(net.feed)


def test_same_padding_gives_a_transposed_convolution_its_full_size():
    net = Net()
    x, weight = net.input(np.float32([[[1, 2]]])), np.ones((1, 1, 1), np.float32)
    y = net.ConvTranspose(x, weight, strides=[3], auto_pad="SAME_UPPER")
    assert tw.compile(net.model(y)).run(net.feed)[y].tolist() == [[[1, 0, 0, 2, 0, 0]]]


@pytest.mark.parametrize(("size", "beta"), [(5, 0.75), (4, 0.5), (1, 1.0), (21, 0.6)])
def test_local_response_norm(size, beta):
    net = Net()
    x = net.normal(2, 19, 3, 5)
    y = net.LRN(net.input(x, ("n", "c", "h", 5)), size=size, alpha=0.5, beta=beta, bias=2.0)
    sums = [(x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] ** 2).sum(1) for c in range(19)]
    expected = x / (2 + 0.5 / size * np.stack(sums, 1)) ** beta
    assert_close(tw.compile(net.model(y)).run(net.feed)[y], expected)


@pytest.mark.parametrize("declared", [None, ("n", "c", "h", "w")])
def test_blocks(declared):
    net = Net()
    x = net.input(net.normal(2, 18, 6, 9), declared)
    shuffles = (net.DepthToSpace(x, blocksize=3, mode=mode) for mode in ("DCR", "CRD"))
    net.check(*shuffles, net.SpaceToDepth(x, blocksize=3))


def test_columns_to_image():
    net = Net()
    x, sizes = net.input(net.normal(2, 18, 24), ("n", 18, "blocks")), net.input([7, 8])
    net.check(net.Col2Im(x, sizes, [2, 3], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 2]))


@pytest.mark.parametrize(
    "declared", [None, pytest.param(("n", 8, "h", "w"), marks=pytest.mark.full)]
)
def test_layers_have_no_transposes_between_them(declared):
    net = Net()

    def convolved(x, inputs):
        return net.Relu(net.Conv(x, net.normal(16, inputs, 3, 3, scale=0.1), pads=[1] * 4))

    x = convolved(net.input(net.normal(1, 8, 6, 6), declared), 8)
    x = net.MaxPool(net.LRN(x, size=5), kernel_shape=[2, 2], strides=[2, 2])
    doubled = np.float32([1, 1, 2, 2])
    branches = [
        net.ConvTranspose(x, net.normal(16, 4, 4, 4), net.normal(4), strides=[2, 2], pads=[1] * 4),
        net.DepthToSpace(x, blocksize=2),
        net.Resize(x, None, doubled),
        net.Resize(x, None, doubled, mode="linear"),
    ]
    model = net.model(convolved(net.Concat(*branches, axis=1), 40))
    module = tw.compile(model)
    assert_same(module.run(net.feed), reference(model, net.feed))
    assert sum(step.operators.count("transpose") for step in steps(module)) == 2
