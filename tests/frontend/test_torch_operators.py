"""The operators that torch's exporter gets wrong, by torch.compile and by tw.compile."""

import pytest
from torch_compiled import assert_close, check, compiled, fresh_inference, torch

import tilewright as tw

nn, functional = torch.nn, torch.nn.functional

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("error:Compiling the model")]


@pytest.fixture(autouse=True)
def inference():
    with fresh_inference():
        yield


def assigned(x, index, value):
    y = x.clone()
    y[index] = value
    return y


def attention(x, **options):
    return functional.scaled_dot_product_attention(x, x * 2, x + 1, **options)


LARGE = 2**40 + 1
# Where the translation of torch's exporter is missing, or differs from eager PyTorch.
CORRECTED = {
    "broadcast copy": lambda x: assigned(x, (0, slice(1, 3)), x[1, 0, 0]),
    "floor division": lambda x: torch.div((x * 9).long() * LARGE, -7, rounding_mode="floor"),
    "truncating division": lambda x: torch.div((x * 9).long() * LARGE, 7, rounding_mode="trunc"),
    "doubles": lambda x: (x.double() * 0.1 + torch.full((6,), 0.3, dtype=torch.float64)) * 1e9 % 1,
    "scaled halves": lambda x: (x.half() / 1e5, x.bfloat16() * 0.3),
    "extremes": lambda x: (x.amax(), x.amin(1), *x.aminmax()),
    "stable sort": lambda x: (x > 0).float().sort(stable=True, descending=True),
    "distances": lambda x: torch.cdist(x, x + 1, p=1),
    "adaptive maximum": lambda x: functional.adaptive_max_pool2d(x, (2, 1)),
    "diagonal": lambda x: torch.diagonal_scatter(x, x[..., 0], 1, 2, 3),
    "scattered mean": lambda x: x.scatter_reduce(2, (x > 0).long(), x * 2, "mean"),
    "instance norm": lambda x: functional.instance_norm(x),
    "blind queries": lambda x: attention(x, attn_mask=torch.ones(4, 4).tril(-1).bool()),
    "causal attention": lambda x: attention(x, is_causal=True, scale=0.3),
    "empty constant": lambda x: torch.cat([torch.tensor([]), x], 2) + torch.tensor([1.0]),
    "whole scale": lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
    "other scale": lambda x: functional.interpolate(x, scale_factor=1.7, mode="bilinear"),
    "scale of a line": lambda x: functional.interpolate(x[0], scale_factor=1.7, mode="linear"),
}


@pytest.mark.parametrize("name", CORRECTED)
def test_operators(name):
    check(CORRECTED[name], torch.randn(2, 3, 4, 6))


@pytest.mark.parametrize("name", CORRECTED)
def test_a_module_as_a_model_has_the_same_corrections(name):
    class Network(nn.Module):
        def forward(self, x):
            results = CORRECTED[name](x)
            results = results if isinstance(results, tuple) else [results]
            return [y.float() if y.dtype == torch.bfloat16 else y for y in results]

    x = torch.randn(2, 3, 4, 6)
    outputs = tw.compile(Network(), example_inputs=x).run({"x": x})
    assert_close(list(map(torch.from_numpy, outputs.values())), Network()(x))


class Resizing(nn.Module):
    def __init__(self, scales, **options):
        super().__init__()
        self.scales, self.options = scales, options

    def forward(self, x):
        return [functional.interpolate(x, scale_factor=s, **self.options) for s in self.scales]


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("nearest", {}),
        ("bilinear", {}),
        ("bilinear", {"align_corners": True}),
        ("bilinear", {"antialias": True}),
        ("bicubic", {}),
        ("bicubic", {"antialias": True}),
    ],
)
def test_scales_that_leave_a_fraction_of_a_pixel(mode, options):
    network = Resizing([0.125, 0.25, 0.5, 0.7, 0.75, 1.5, 2.5], mode=mode, **options)
    check(network, torch.randn(1, 2, 10, 13))
    example = torch.randn(1, 2, 32, 40)
    module = tw.compile(network, example_inputs=example, shapes={"x": (1, 2, -1, -1)})
    for x in (example, torch.randn(1, 2, 17, 30)):
        assert_close(list(map(torch.from_numpy, module.run({"x": x}).values())), network(x))


def test_antialiasing_copies_an_axis_that_keeps_its_size():
    check(Resizing([1.1], mode="bilinear", antialias=True), torch.randn(1, 2, 8, 13))


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (nn.AvgPool2d(2, divisor_override=1), r"avg_pool2d\.default with divisor_override"),
        (Resizing([0.5], mode="bicubic", antialias=True, align_corners=True), "with align_corners"),
    ],
)
def test_an_argument_that_the_translation_would_lose_is_refused(network, cause):
    for attempt in (compiled(network), lambda x: tw.compile(network, example_inputs=x)):
        with pytest.raises(tw.Error, match=cause):
            attempt(torch.randn(1, 2, 4, 4))
