"""Convolutional networks that transformers lacks, with their papers' widths."""

import torch
from torch import nn


def normalised(inputs, outputs, size=1, stride=1, *, activation=nn.ReLU, dilation=1, groups=1):
    padding = dilation * (size // 2)
    layer = nn.Conv2d(inputs, outputs, size, stride, padding, dilation, groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


class Residual(nn.Module):
    def __init__(self, *layers, shortcut=None):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def bottleneck(inputs, inner, outputs, stride=1, **options):
    projection = normalised(inputs, outputs, 1, stride, activation=nn.Identity)
    block = Residual(
        normalised(inputs, inner),
        normalised(inner, inner, 3, stride, **options),
        normalised(inner, outputs, activation=nn.Identity),
        shortcut=None if inputs == outputs else projection,
    )
    return nn.Sequential(block, nn.ReLU())


def bottleneck_stages(narrowing, strides, dilations, groups):
    """ResNet-50's trunk, with two blocks in each stage."""
    layers, inputs = [normalised(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, stride, dilation in zip((256, 512, 1024, 2048), strides, dilations, strict=True):
        inner, options = width // narrowing, {"dilation": dilation, "groups": groups}
        layers.append(bottleneck(inputs, inner, width, stride, **options))
        layers.append(bottleneck(width, inner, width, **options))
        inputs = width
    return nn.Sequential(*layers)


def resnext():
    """32x4d."""
    trunk = bottleneck_stages(2, strides=(1, 2, 2, 2), dilations=(1, 1, 1, 1), groups=32)
    return nn.Sequential(trunk, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))


class AtrousPyramid(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        dilated = (normalised(inputs, width, 3, dilation=rate) for rate in (6, 12, 18))
        self.branches = nn.ModuleList([normalised(inputs, width), *dilated])
        self.whole = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(inputs, width, 1), nn.ReLU())
        self.merge = normalised(5 * width, width)

    def forward(self, x):
        parts = [branch(x) for branch in self.branches]
        return self.merge(torch.cat([*parts, self.whole(x).expand_as(parts[0])], 1))


def deeplab():
    """Version 3, with an output stride of 16."""
    trunk = bottleneck_stages(4, strides=(1, 2, 2, 1), dilations=(1, 1, 1, 2), groups=1)
    resize = nn.Upsample(scale_factor=16, mode="bilinear")
    return nn.Sequential(trunk, AtrousPyramid(2048, 256), nn.Conv2d(256, 21, 1), resize)


class Excitation(nn.Module):
    def __init__(self, width):
        super().__init__()
        inner = 8 * round(width / 32)
        layers = nn.Conv2d(width, inner, 1), nn.ReLU(), nn.Conv2d(inner, width, 1)
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *layers, nn.Hardsigmoid())

    def forward(self, x):
        return x * self.gate(x)


# The window, the inner and the outer width, the stride, the activation, and whether it is gated.
_MOBILENETV3_LARGE = [
    (3, 16, 16, 1, nn.ReLU, False),
    (3, 64, 24, 2, nn.ReLU, False),
    (3, 72, 24, 1, nn.ReLU, False),
    (5, 72, 40, 2, nn.ReLU, True),
    *[(5, 120, 40, 1, nn.ReLU, True)] * 2,
    (3, 240, 80, 2, nn.Hardswish, False),
    (3, 200, 80, 1, nn.Hardswish, False),
    *[(3, 184, 80, 1, nn.Hardswish, False)] * 2,
    (3, 480, 112, 1, nn.Hardswish, True),
    (3, 672, 112, 1, nn.Hardswish, True),
    (5, 672, 160, 2, nn.Hardswish, True),
    *[(5, 960, 160, 1, nn.Hardswish, True)] * 2,
]


def mobilenetv3():
    layers, inputs = [normalised(3, 16, 3, 2, activation=nn.Hardswish)], 16
    for size, inner, outputs, stride, activation, is_gated in _MOBILENETV3_LARGE:
        block = nn.Sequential(
            normalised(inputs, inner, activation=activation) if inner > inputs else nn.Identity(),
            normalised(inner, inner, size, stride, activation=activation, groups=inner),
            Excitation(inner) if is_gated else nn.Identity(),
            normalised(inner, outputs, activation=nn.Identity),
        )
        layers.append(Residual(block) if inputs == outputs else block)
        inputs = outputs
    layers += [normalised(160, 960, activation=nn.Hardswish), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000))


def _leaky(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.LeakyReLU(0.2))


class DenseBlock(nn.Module):
    def __init__(self, width=64, growth=32):
        super().__init__()
        self.layers = nn.ModuleList(_leaky(width + n * growth, growth) for n in range(4))
        self.merge = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return x + 0.2 * self.merge(torch.cat(features, 1))


def esrgan():
    """Doubles an image's sides."""
    trunk = Residual(*(DenseBlock() for _ in range(3)), nn.Conv2d(64, 64, 3, padding=1))
    enlarge = nn.Upsample(scale_factor=2), _leaky(64, 64), _leaky(64, 64)
    first, last = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 3, 3, padding=1)
    return nn.Sequential(first, trunk, *enlarge, last)


def _pointwise(inputs, outputs):
    return nn.Sequential(nn.Conv1d(inputs, outputs, 1, bias=False), nn.BatchNorm1d(outputs))


def _separable(inputs, outputs, size, stride=1, dilation=1):
    padding = dilation * (size // 2)
    along_time = nn.Conv1d(inputs, inputs, size, stride, padding, dilation, inputs, bias=False)
    return nn.Sequential(along_time, _pointwise(inputs, outputs))


def quartznet():
    """5x3."""
    layers, inputs = [_separable(64, 256, 33, stride=2), nn.ReLU()], 256
    for size, width in [(33, 256), (39, 256), (51, 512), (63, 512), (75, 512)]:
        body = [_separable(inputs, width, size)]
        for _ in range(2):
            body += [nn.ReLU(), _separable(width, width, size)]
        layers += [Residual(*body, shortcut=_pointwise(inputs, width)), nn.ReLU()]
        inputs = width
    layers += [_separable(512, 512, 87, dilation=2), nn.ReLU(), _pointwise(512, 1024), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv1d(1024, 29, 1), nn.LogSoftmax(1))
