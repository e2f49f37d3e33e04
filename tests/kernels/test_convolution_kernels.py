"""Every convolution template, at random shapes and with random knobs, against ONNX Runtime."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
from models import Net, assert_same, reference, runnable_targets, steps

import tilewright as tw
from tilewright.compiler import cpu
from tilewright.kernels.convolution import DirectConvolution
from tilewright.kernels.matmul import Matmul
from tilewright.kernels.winograd import Winograd

CHANNELS = (1, 2, 3, 5, 8, 16, 17, 24, 35, 64, 67)


def uses_winograd(module):
    return any(step.template.startswith("Winograd") for step in steps(module))


def check(net, y, **options):
    """Winograd's method mixes a tile's pixels, so even a row that sees only padding has the error
    of whole sums. With normal factors, those reach 5 times the root of their number of terms."""
    model = net.model(y)
    module = tw.compile(model, **options)
    terms = max(
        9 * net.feed["x0"].shape[1], *(math.prod(w.dims[1:]) for w in model.graph.initializer), 1
    )
    scale = 5 * terms**0.5 if uses_winograd(module) else 0
    assert_same(module.run(net.feed), reference(model, net.feed), scale=scale)
    return module


def with_epilogue(net, y, outputs, rank, choose):
    if choose.random() < 0.5:
        y = net.Add(y, net.normal(outputs, *[1] * rank))
    if choose.random() < 0.3:
        shape = reference(net.model(y), net.feed)[y].shape
        y = net.Add(y, net.input(net.normal(*shape)))
    return net.Relu(y) if choose.random() < 0.5 else y


def random_convolution(seed):
    choose, net = random.Random(seed), Net(seed=seed)
    rank = choose.choice((1, 2, 2, 2, 2, 3))
    kind = choose.choice(("plain", "plain", "grouped", "depthwise", "pointwise", "3x3"))
    groups = {"grouped": choose.choice((2, 3)), "depthwise": choose.choice(CHANNELS)}.get(kind, 1)
    inputs, outputs = choose.choice(CHANNELS), choose.choice(CHANNELS)
    if kind == "depthwise":
        inputs, outputs = 1, choose.choice((1, 1, 1, 2))
    taps, strides, dilations = (
        [choose.choice(values) for _ in range(rank)]
        for values in ((1, 2, 3, 3, 5), (1, 1, 2, 3), (1, 1, 1, 2))
    )
    pads = [choose.choice((0, 1, 1, 3)) for _ in range(2 * rank)]
    if kind == "pointwise":
        taps, pads = [1] * rank, [0] * (2 * rank)
    if kind == "3x3":
        taps, strides, dilations = [3] * rank, [1] * rank, [1] * rank
    most = {1: 70, 2: 21, 3: 5}[rank]
    sizes = [(t - 1) * d + choose.randint(1, most) for t, d in zip(taps, dilations, strict=True)]
    x = net.input(net.normal(choose.choice((1, 1, 2, 3)), groups * inputs, *sizes))
    weights = net.normal(groups * outputs, inputs, *taps)
    y = net.Conv(
        net.Neg(net.MaxPool(x, kernel_shape=[1] * rank)) if choose.random() < 0.6 else x,
        net.input(weights) if choose.random() < 0.15 else weights,
        group=groups,
        strides=strides,
        dilations=dilations,
        pads=pads,
    )
    return net, with_epilogue(net, y, groups * outputs, rank, choose)


@pytest.mark.parametrize(
    "seed", [*range(60), *(pytest.param(n, marks=pytest.mark.full) for n in range(60, 600))]
)
def test_random_convolution(seed):
    net, y = random_convolution(seed)
    targets = runnable_targets()
    check(net, y, target=targets[seed % len(targets)], threads=1 + seed % 3)


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(n, marks=pytest.mark.full) for n in range(24, 200))]
)
def test_knobs_never_change_the_result(seed, monkeypatch):
    choose, default_template = random.Random(seed), cpu.default_template
    knobs = {
        DirectConvolution: {
            "tile_ic": (None, 1, 4, 7),
            "tile_oc": (1, 8, 20, 32),
            "tile_ow": (1, 3, 7),
            "tile_oh": (1, 2, 5),
            "unroll_kw": (False, True),
            "is_panel_major": (False, True),
        },
        Matmul: {
            "tile_rows": (1, 3, 6),
            "tile_columns": (4, 16, 48),
            "tile_depth": (None, 3, 16),
            "block_rows": (1, 10, 64),
            "is_panel_major": (False, True),
        },
        Winograd: {
            "tile_size": (2, 3, 4),
            "tile_rows": (1, 5),
            "tile_oc": (16, 32),
            "block_tiles": (None, None, 1, 7, 100),
        },
    }

    def random_template(workload, **options):
        template = default_template(workload, **options)
        space = knobs.get(type(template), {})
        return replace(template, **{knob: choose.choice(space[knob]) for knob in space})

    monkeypatch.setattr(cpu, "default_template", random_template)
    net, y = random_convolution(1000 + seed) if seed % 3 else winograd_layer(seed)
    check(net, y)


def winograd_layer(seed):
    choose, net = random.Random(seed), Net(seed=seed)
    inputs, outputs = choose.choice((48, 64, 67)), choose.choice((48, 64, 75))
    x = net.input(net.normal(choose.choice((1, 2)), inputs, *choose.choices(range(13, 30), k=2)))
    y = net.Conv(x, net.normal(outputs, inputs, 3, 3), pads=choose.choices((0, 1, 1, 2), k=4))
    return net, with_epilogue(net, y, outputs, 2, choose)


@pytest.mark.parametrize(
    "seed", [*range(14), *(pytest.param(n, marks=pytest.mark.full) for n in range(14, 250))]
)
def test_winograd_takes_any_filter_stride_dilation_and_group(seed, monkeypatch):
    choose, net = random.Random(seed), Net(seed=seed)
    rank, groups = 1 + seed % 2, choose.choice((1, 1, 3))
    steps = choose.choices([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2), (1, 5)], k=rank)
    strides, dilations = map(list, zip(*steps, strict=True))
    taps = [choose.choice((1, 2, 3, 5, 7)) for _ in range(rank - 1)]
    taps.insert(choose.randrange(rank), choose.choice((4, 5, 7, 11)))
    inputs, outputs = choose.choice(CHANNELS[1:]), choose.choice(CHANNELS) if groups == 1 else 16

    def image():
        reaches = ((count - 1) * step for count, step in zip(taps, dilations, strict=True))
        sizes = [reach + choose.randint(1, 200 if rank == 1 else 20) for reach in reaches]
        return net.normal(choose.choice((1, 2)), groups * inputs, *sizes)

    def any_candidate(workload, **options):
        if workload.operator.name != "convolution":
            return default_template(workload, **options)
        return choose.choice(list(Winograd.candidates(workload)))

    default_template = cpu.default_template
    monkeypatch.setattr(cpu, "default_template", any_candidate)
    is_open = seed % 4 < 2
    x = net.input(image(), ("batch", groups * inputs, *"xy"[:rank]) if is_open else None)
    weights = net.normal(groups * outputs, inputs, *taps)
    pads = choose.choices((0, 1, 4), k=2 * rank)
    y = net.Conv(x, weights, group=groups, strides=strides, dilations=dilations, pads=pads)
    module = check(net, y)
    assert uses_winograd(module)
    for feed in [{x: image()} for _ in range(3 * is_open)]:
        assert_same(
            module.run(feed), reference(net.model(y), feed), scale=5 * weights[0].size ** 0.5
        )


@pytest.mark.parametrize("opt_level", [2, 3])
def test_winograd_is_used_only_at_the_top_level(opt_level):
    net, y = winograd_layer(0)
    assert uses_winograd(check(net, y, opt_level=opt_level)) == (opt_level == 3)


def test_below_the_top_level_infinity_stays_in_its_window():
    net = Net()
    image = net.normal(1, 64, 16, 16)
    image[0, 5, 7, 7] = np.inf
    y = net.Conv(net.input(image), np.abs(net.normal(64, 64, 3, 3)), pads=[1] * 4)
    result = net.check(y, opt_level=2).run(net.feed)[y]
    assert np.isinf(result).sum() == 64 * 9


@pytest.mark.parametrize("seed", range(10))
def test_open_batch_height_and_width(seed):
    choose, net = random.Random(seed), Net(seed=seed)
    channels = choose.choice((3, 19, 64))
    groups, taps, stride = [(1, 3, 1), (1, 3, 2), (1, 1, 2), (channels, 3, 1), (1, 5, 1)][seed % 5]
    x = net.input(net.normal(1, channels, 9, 9), ("batch", channels, "height", "width"))
    weights = net.normal(channels, channels // groups, taps, taps)
    y = net.Relu(net.Conv(x, weights, group=groups, strides=[stride] * 2, pads=[taps // 2] * 4))
    module = net.check(y)
    for batch, height, width in ((3, 1, 1), (1, 17, 30), (2, 8, 5)):
        feed = {x: net.normal(batch, channels, height, width)}
        assert_same(module.run(feed), reference(net.model(y), feed))


@pytest.mark.parametrize("seed", range(16))
def test_random_pool(seed):
    choose, net = random.Random(seed), Net(seed=seed)
    rank = choose.choice((1, 2, 2, 3))
    taps = choose.choices((2, 3, 4), k=rank)
    sizes = [choose.randint(4, 13) for _ in range(rank)]
    x = net.input(net.normal(choose.choice((1, 2)), choose.choice(CHANNELS), *sizes) - 2)
    pool = net.MaxPool if seed % 2 else net.AveragePool
    pads = [choose.randrange(size) for size in taps * 2]
    net.check(pool(x, kernel_shape=taps, strides=choose.choices((1, 2, 3), k=rank), pads=pads))
