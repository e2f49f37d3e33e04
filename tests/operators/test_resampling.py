"""Resize, and the operators that read images at places which come from data."""

import os

import numpy as np
import pytest
from models import Net, assert_same, reference, steps

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("error")
full = pytest.mark.full
OPEN = ("n", "c", "h", "w")
TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=full) for n in range(3, 60))])
def test_fractional_scales(seed):
    net, mode = Net(seed=seed), ["nearest", "linear", "cubic"][seed % 3]
    x = net.input(net.normal(2, 3, *net.random.integers(4, 12, 2)), OPEN if seed % 2 else None)
    scales = np.float32([1, 1, *net.random.choice([0.3, 0.5, 0.7, 1.3, 1.5, 2, 2.6, 3], 2)])
    options = {"mode": mode, "coordinate_transformation_mode": TRANSFORMS[seed % 5]}
    if mode == "nearest":
        options["nearest_mode"] = ROUNDINGS[seed % 4]
    else:
        options["antialias"] = antialias = seed // 2 % 2
        options["exclude_outside"] = (
            int(net.random.integers(2)) if antialias or mode == "cubic" else 0
        )
    net.check(net.Resize(x, None, scales, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "linear"},
        {"nearest_mode": "floor"},
        pytest.param({"mode": "cubic", "antialias": 1}, marks=full),
    ],
)
def test_one_compile_serves_every_size(options):
    net = Net()
    x, sizes = net.input(net.normal(1, 3, 5, 7), OPEN), net.input([8, 4])
    model = net.model(net.Resize(x, None, None, sizes, axes=[-2, -1], **options))
    module = tw.compile(model)
    for shape, wanted in [((1, 3, 5, 7), [8, 4]), ((2, 1, 33, 1), [4, 16]), ((1, 2, 4, 4), [1, 8])]:
        feed = {x: net.normal(*shape), sizes: np.int64(wanted)}
        assert_same(module.run(feed), reference(model, feed))
    (empty,) = module.run({x: net.normal(1, 2, 3, 3), sizes: np.int64([0, 2])}).values()
    assert empty.shape == (1, 2, 0, 2)
    with pytest.raises(tw.Error, match="at least 0"):
        module.run({x: net.normal(1, 2, 3, 3), sizes: np.int64([-1, 2])})
    with pytest.raises(tw.Error, match="elements along axis 2"):
        module.run({x: net.normal(1, 2, 0, 3), sizes: np.int64([2, 2])})


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_aspect_ratio_with_open_sizes(policy):
    net = Net()
    x, sizes = net.input(net.normal(1, 2, 5, 9), OPEN), net.input([7, 6])
    net.check(net.Resize(x, None, None, sizes, axes=[2, 3], keep_aspect_ratio_policy=policy))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_crop_beyond_the_image(mode):
    net = Net()
    x, roi = net.input(net.normal(1, 2, 5, 9)), np.float32([0, 0, -0.3, 0.9, 1, 1, 0.8, 0.1])
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    net.check(net.Resize(x, roi, None, [1, 2, 6, 4], mode=mode, **options))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset", [7, 9, 10, 11])
def test_old_opsets(opset, mode):
    net = Net(opset=opset)
    x, scales = net.input(net.normal(1, 2, 7, 5)), [1, 1, 1.5 if opset < 10 else 0.6, 2.5]
    if opset == 7:
        net.check(net.Upsample(x, scales=list(map(float, scales)), mode=mode))
    elif opset == 11:
        options = (
            {"coordinate_transformation_mode": "tf_half_pixel_for_nn"} if mode == "nearest" else {}
        )
        net.check(net.Resize(x, np.float32([]), np.float32(scales), mode=mode, **options))
    else:
        net.check((net.Upsample if opset == 9 else net.Resize)(x, np.float32(scales), mode=mode))


def test_whole_scales_only_move_data():
    net = Net()
    x = net.input(np.arange(24, dtype=np.int32).reshape(1, 2, 3, 4) + 2**30, OPEN)
    module = net.check(net.Resize(x, None, np.float32([1, 1, 3, 2])))
    assert [step.operators for step in steps(module)] == [("repeat_elements",)]


def test_infinity_stays_in_its_own_image():
    net = Net()
    x, sizes = net.input(np.float32([[1, 1], [np.inf, np.inf]])), net.input([2, 3])
    y = net.Resize(x, None, None, sizes, mode="linear")
    assert tw.compile(net.model(y)).run(net.feed)[y].tolist() == [[1] * 3, [np.inf] * 3]


def test_interpolated_integers_round_and_saturate():
    net, pixels = Net(), np.uint8([[[[0, 0, 255, 255, 9]] * 2]])
    scales = np.float32([1, 1, 1, 3])
    whole, real = (
        net.Resize(net.input(x), None, scales, mode="cubic") for x in (pixels, np.float32(pixels))
    )
    results = tw.compile(net.model(whole, real)).run(net.feed)
    np.testing.assert_array_equal(results[whole], results[real].round().clip(0, 255))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [
        ("linear", (5, 7)),
        *(
            pytest.param(*case, marks=full)
            for case in [
                ("nearest", (5, 1)),
                ("cubic", (5, 7)),
                ("linear", (3, 1, 4)),
                ("nearest", (3, 5, 4)),
            ]
        ),
    ],
)
def test_grid_sample(mode, sizes, padding):
    torch = pytest.importorskip("torch")
    net, rank = Net(), len(sizes)
    x, grid = net.normal(2, 9, *sizes), net.normal(2, *[5] * rank, rank, scale=2)
    inputs = net.input(x, ("n", "c", *"abd"[:rank])), net.input(grid)
    outputs = [
        net.GridSample(*inputs, mode=mode, padding_mode=padding, align_corners=n) for n in (0, 1)
    ]
    tensors, name = (
        (torch.tensor(x), torch.tensor(grid)),
        mode if mode == "nearest" else f"bi{mode}",
    )
    expected = {
        y: torch.nn.functional.grid_sample(*tensors, name, padding, bool(n)).numpy()
        for n, y in enumerate(outputs)
    }
    assert_same(tw.compile(net.model(*outputs)).run(net.feed), expected)


def test_a_grid_that_is_not_finite_reads_nothing():
    net = Net()
    grid = np.float32([[[[np.nan, 0], [np.inf, -np.inf], [1e30, 0]]]])
    y = net.GridSample(net.input(net.normal(1, 2, 3, 3)), net.input(grid), mode="nearest")
    assert not tw.compile(net.model(y)).run(net.feed)[y].any()


@pytest.mark.parametrize(
    ("opset", "mode", "ratio"), [(16, "avg", 0), (16, "max", 2), (10, "avg", 2), (10, "max", 0)]
)
def test_roi_align(opset, mode, ratio):
    if mode == "max" and os.name == "nt":
        pytest.skip("under wine, ONNX Runtime crashes while it opens this model")
    net = Net(opset=opset)
    corners = net.random.uniform(-12, 25, (9, 2))
    boxes = np.float32(np.hstack([corners, corners + net.random.uniform(0, 30, (9, 2))]))
    boxes[0], boxes[1] = 3, [-300, -200, 400, 300]
    x, boxes = net.input(net.normal(2, 19, 9, 11) - 1, OPEN), net.input(boxes, ("boxes", 4))
    images = net.input(np.arange(9) % 2, ("boxes",))
    options = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": ratio}
    y = net.RoiAlign(x, boxes, images, mode=mode, **options)
    module = net.check(y)
    none = {boxes: np.zeros((0, 4), np.float32), images: np.zeros(0, np.int64)}
    assert module.run(net.feed | none)[y].shape == (0, 19, 3, 2)
    huge = {
        boxes: np.float32([[-1e9, -1e9, 1e9, 1e9], [0, 0, np.inf, np.nan]]),
        images: np.int64([0, 1]),
    }
    assert np.isfinite(module.run(net.feed | huge)[y][0]).all()
    with pytest.raises(tw.Error, match="out of range"):
        module.run(net.feed | {images: np.full(9, 2)})


def test_max_roi_pool():
    net = Net()
    boxes = np.float32(
        [[0, 1, 3, 14, 15], [1, -5, -3, 40, 9], [1, 50, 50, 60, 60], [0, 9, 9, 2, 2]]
    )
    x, boxes = net.input(net.normal(2, 19, 9, 11), OPEN), net.input(boxes)
    net.check(net.MaxRoiPool(x, boxes, pooled_shape=[3, 2], spatial_scale=0.5))


@pytest.mark.parametrize("declared", [None, pytest.param(("n", 12, "h", "w"), marks=full)])
def test_deformable_convolution(declared):
    net = Net(opset=22)
    x = net.input(net.normal(2, 12, 7, 8), declared)
    offset, mask = net.input(net.normal(2, 36, 4, 6, scale=2)), net.input(net.normal(2, 18, 4, 6))
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2]}
    weight, bias = net.normal(10, 6, 2, 3), net.normal(10)
    net.check(net.DeformConv(x, weight, offset, bias, mask, group=2, offset_group=3, **window))
