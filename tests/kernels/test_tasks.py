"""Templates cut real layers into enough tasks for many cores, and take open sizes by their role."""

import re

import numpy as np
import pytest
from models import Net, assert_same, reference, steps

import tilewright as tw
from tilewright.compiler import choices, kernel
from tilewright.kernels.matmul import Matmul
from tilewright.kernels.tasks import MOST_THREADS
from tilewright.loops.rewrite import substitute
from tilewright.loops.stmt import For, LoopKind, statements_in
from tilewright.target import Machine

TARGET = "llvm -mcpu=znver3 -mtriple=x86_64-linux-gnu"


def product(rows, depth, columns, labels=None):
    net = Net()
    x = net.input(net.normal(rows, depth), labels and (labels, depth))
    return net, net.MatMul(x, net.normal(depth, columns))


def convolution(sizes, inputs, outputs, taps, labels=None, **options):
    """With its channels last, so that it is the model's only kernel."""
    net, rank = Net(), len(sizes)
    x = net.input(net.normal(1, *sizes, inputs), labels and (1, *labels, inputs))
    weights = net.normal(outputs, inputs // options.get("group", 1), *[taps] * rank)
    x = net.Transpose(x, perm=[0, rank + 1, *range(1, rank + 1)])
    y = net.Conv(x, weights, pads=[taps // 2] * 2 * rank, **options)
    return net, net.Transpose(y, perm=[0, *range(2, rank + 2), 1])


def total(count):
    net = Net()
    return net, net.ReduceSum(net.input(net.normal(count)))


@pytest.mark.parametrize(
    ("layer", "opt_level", "template", "least"),
    [
        (lambda: product(128, 768, 768), 2, "Matmul", 2 * MOST_THREADS),
        (lambda: product(128, 768, 768, "rows"), 2, "Matmul", 2 * MOST_THREADS),
        (lambda: product(49, 960, 160), 2, "Matmul", MOST_THREADS),
        (lambda: product(1, 1280, 1000), 2, "Matmul", MOST_THREADS // 2),
        (lambda: product(128, 768, 1536), 3, "FastMatmul", 2 * MOST_THREADS),
        (lambda: convolution([56, 56], 32, 32, 3), 2, "DirectConvolution", 56),
        (lambda: convolution([8000], 32, 32, 7), 2, "DirectConvolution", 2 * MOST_THREADS),
        (lambda: convolution([8000], 32, 32, 7), 3, "Winograd", MOST_THREADS),
        (lambda: convolution([14, 14], 256, 256, 3), 3, "Winograd", 4 * MOST_THREADS),
        (lambda: convolution([14, 14], 512, 512, 7, group=512), 3, "Channelwise", MOST_THREADS),
        (lambda: total(1 << 21), 3, "Reduce", MOST_THREADS),
    ],
)
def test_the_main_loop_has_enough_tasks(layer, opt_level, template, least, monkeypatch):
    if template == "FastMatmul" and not Machine(TARGET).can_pair_products:
        pytest.skip("Only x86 can compile paired products.")
    counts, lower = [], kernel.lower

    def counting(*arguments, **options):
        function = lower(*arguments, **options)
        for loop in statements_in(function.body):
            if isinstance(loop, For) and loop.kind is LoopKind.PARALLEL:
                extent = loop.variable.extent
                values = {v: MOST_THREADS if v.name == "threads" else 128 for v in extent.variables}
                counts.append(substitute(extent, values).low)
        return function

    monkeypatch.setattr(kernel, "lower", counting)
    net, y = layer()
    (step,) = steps(tw.compile(net.model(y), target=TARGET, opt_level=opt_level))
    assert step.template.startswith(f"{template}(")
    assert max(counts) >= least


def after_a_stride_of_320():
    net = Net()
    frames = net.MaxPool(
        net.input(net.normal(1, 32, 700), (1, 32, "samples")), kernel_shape=[1], strides=[320]
    )
    return net, net.MatMul(net.Transpose(frames, perm=[0, 2, 1]), net.normal(32, 64))


def test_rows_that_derive_from_a_longer_size_get_a_tall_tile():
    net, y = after_a_stride_of_320()
    module = tw.compile(net.model(y))
    assert int(re.search(r"tile_rows=(\d+)", steps(module)[-1].template)[1]) >= 4
    for samples in (1, 321, 9000):
        feed = {"x0": net.normal(1, 32, samples)}
        assert_same(module.run(feed), reference(net.model(y), feed))


def test_what_the_first_release_chose_for_them_is_still_a_candidate(monkeypatch):
    found, default_for = [], kernel.default_for

    def noting(workload, options):
        found.extend(choices.candidates_for(workload, options).values())
        return default_for(workload, options)

    monkeypatch.setattr(kernel, "default_for", noting)
    net, y = after_a_stride_of_320()
    tw.compile(net.model(y), target=TARGET)
    assert Matmul(1, 32, None, 1, True) in found


@pytest.mark.parametrize("opt_level", [2, 3])
def test_a_long_row_of_open_length(opt_level):
    net, y = convolution([50], 19, 35, 5, ["length"], dilations=[2])
    module = tw.compile(net.model(y), opt_level=opt_level)
    for length in (5, 6, 197, 3001):
        feed = {"x0": net.normal(1, length, 19)}
        assert_same(module.run(feed), reference(net.model(y), feed), scale=5 * np.sqrt(5 * 19))
