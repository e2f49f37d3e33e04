"""Direct convolutions skip the taps that meet only zero padding, and no others."""

import random
import re

import numpy as np
import pytest
from models import Net, assert_same, reference, runnable_targets
from narrow_cases import codes

import tilewright as tw
from tilewright.compiler import cpu
from tilewright.compiler.driver import compile_model
from tilewright.compiler.options import Options
from tilewright.kernels.convolution import DirectConvolution
from tilewright.kernels.padding import share_of_taps
from tilewright.target import Machine


def random_geometry(choose):
    """Padding may be wider than the filter, so that some outputs have no tap at all."""
    rank = choose.choice((1, 2, 2, 2, 3))
    taps, strides, dilations = (
        choose.choices(values, k=rank) for values in ((2, 3, 3, 5), (1, 1, 2), (1, 1, 2))
    )
    pads = choose.choices((0, 1, 1, 2, 4), k=2 * rank)
    sizes = [
        max((count - 1) * step - pads[axis] - pads[rank + axis], 0) + choose.randint(1, 6)
        for axis, (count, step) in enumerate(zip(taps, dilations, strict=True))
    ]
    return sizes, taps, {"strides": strides, "dilations": dilations, "pads": pads}


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(n, marks=pytest.mark.full) for n in range(24, 240))]
)
def test_tiles_within_a_row_give_exact_sums(seed, monkeypatch):
    choose, net = random.Random(seed), Net(seed=seed)
    sizes, taps, options = random_geometry(choose)
    groups = choose.choice((1, 1, 2))
    x = codes(net, "uint8", 2, 9 * groups, *sizes)
    weights = codes(net, "int8", 19 * groups, 9, *taps, bound=7)
    shape = ("n", *x.shape[1:]) if seed % 4 else (2, x.shape[1], "first", *sizes[1:])
    if seed % 2:
        zero = np.uint8(choose.choice((0, 0, 5)))
        y = net.ConvInteger(net.input(x, shape), weights, zero, group=groups, **options)
    else:
        y = net.Conv(net.input(np.float32(x), shape), np.float32(weights), group=groups, **options)
    model = net.model(y)
    expected = reference(model, net.feed)
    width, default_template = expected[y].shape[-1], cpu.default_template
    divisors = [n for n in range(1, width + 1) if width % n == 0]
    knobs = (None, 2), (8, 16), (width, *divisors), (1, 2, 3), (False, True), (False, True)

    def within_a_row(workload, **options):
        if type(template := default_template(workload, **options)) is DirectConvolution:
            return DirectConvolution(*map(choose.choice, knobs))
        return template

    monkeypatch.setattr(cpu, "default_template", within_a_row)
    module = tw.compile(model, target=choose.choice(runnable_targets()), opt_level=2)
    assert_same(module.run(net.feed), expected, tolerance=0)


@pytest.mark.parametrize("seed", range(8))
def test_the_share_of_taps_is_that_of_a_convolution_of_ones(seed, monkeypatch):
    net, (sizes, taps, options) = Net(), random_geometry(random.Random(seed))
    ones = np.ones((1, 1, *sizes), "float32"), np.ones((2, 1, *taps), "float32")
    y = net.Conv(net.input(ones[0]), ones[1], **options)
    counts, shares = reference(net.model(y), net.feed)[y], []
    default_template = cpu.default_template

    def noting_share(workload, **options):
        if "window" in workload.attributes:
            # The window has lost any taps that meet only padding everywhere.
            kept = np.prod(workload.attributes["window"].shape)
            # A 1-D convolution is long, so it skips nothing.
            expected = counts.mean() / kept if taps[1:] else 1
            shares.append(share_of_taps(workload, counts.shape[-1], 1) / expected)
        return default_template(workload, **options)

    monkeypatch.setattr(cpu, "default_template", noting_share)
    net.check(y, opt_level=0)  # or the taps that never meet data would be cut off first
    assert shares == [pytest.approx(1)]


@pytest.mark.parametrize(("size", "loops"), [(7, [12, 14, 12]), (14, [26, 28, 26])])
def test_a_whole_row_has_no_code_for_the_taps_beyond_its_ends(size, loops):
    net = Net()
    x = net.input(codes(net, "uint8", 1, 256, size, size))
    y = net.ConvInteger(x, codes(net, "int8", 256, 256, 3, 3), pads=[1] * 4)
    options = Options(Machine("llvm -mtriple=x86_64-linux-gnu -mcpu=znver4"), dumps={"asm": []})
    compile_model(net.model(y), options)
    blocks = re.split(r"(?m)^\.LBB", "\n".join(options.dumps["asm"]))
    counts = [count for block in blocks if (count := block.count("vpdpbusd"))]
    assert counts and counts == loops * (len(counts) // 3)
