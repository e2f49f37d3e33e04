"""Networks beyond classifiers and transformers, with seeded weights."""

import torch
from torch import nn


def convolution(inputs, outputs, stride=1):
    layer = nn.Conv2d(inputs, outputs, 3, stride, 1)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.ReLU())


class UNet(nn.Module):
    """Goes up by transposed convolution and by bilinear resizing in turn."""

    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(convolution(inputs, outputs), convolution(outputs, outputs))

        def upward(number, width):
            if number % 2 == 0:
                return nn.ConvTranspose2d(2 * width, width, 2, 2)
            resize = nn.Upsample(scale_factor=2, mode="bilinear")
            return nn.Sequential(nn.Conv2d(2 * width, width, 1), resize)

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(upward(*entry) for entry in enumerate(widths[-2::-1]))
        self.merge = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 5, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30_000, 128)
        self.lstm = nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)
        self.tags = nn.Linear(512, 17)

    def forward(self, tokens):
        return self.tags(self.lstm(self.embedding(tokens))[0]).log_softmax(-1)


class Suppression(torch.autograd.Function):
    """Exports as NonMaxSuppression. Tracing needs only the result's type and rank."""

    @staticmethod
    def forward(context, boxes, scores):
        return torch.zeros(2, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, boxes, scores):
        limits = (graph.op("Constant", value_t=torch.tensor([x])) for x in (20, 0.45, 0.6))
        return graph.op("NonMaxSuppression", boxes, scores, *limits, center_point_box_i=1)


class Detector(nn.Module):
    """One stage: each cell of a grid proposes boxes. Gives rows of box, score and class."""

    anchors, classes, cells = 3, 20, 14

    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()
        stages = (
            nn.Sequential(convolution(inputs, width, stride=2), convolution(width, width))
            for inputs, width in zip((3, *widths), widths, strict=False)
        )
        self.backbone = nn.Sequential(*stages)
        self.head = nn.Conv2d(widths[-1], self.anchors * (4 + self.classes), 1)
        corners = torch.cartesian_prod(*[torch.arange(float(self.cells))] * 2)
        self.register_buffer("corners", corners.repeat_interleave(self.anchors, 0))

    def forward(self, image):
        raw = self.head(self.backbone(image)).permute(0, 2, 3, 1).reshape(1, -1, 4 + self.classes)
        centres, sides = raw[..., :2].sigmoid() + self.corners, 3 * raw[..., 2:4].exp()
        boxes, scores = torch.cat([centres, sides], -1), raw[..., 4:].sigmoid().transpose(1, 2)
        chosen = Suppression.apply(boxes, scores)
        label, box = chosen[:, 1], chosen[:, 2]
        return torch.cat([boxes[0, box], scores[0, label, box][:, None], label[:, None].float()], 1)
