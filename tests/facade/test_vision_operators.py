"""Each vision operator against a plain NumPy version of its definition."""

import itertools
import math

import numpy as np
import pytest
from relay_cases import check, normal

from tilewright.tvm import relay
from tilewright.tvm.relay import vision


def detections(seed, batch=2, count=70):
    """Rows of class, score and box, with ties, reversed corners, and scores of 0 or less."""
    random = np.random.default_rng(seed)
    corners = random.integers(0, 12, (batch, count, 2))
    others = corners + random.integers(-2, 9, (batch, count, 2))
    classes, scores = (
        random.integers(-1, 3, (batch, count, 1)),
        random.integers(-2, 30, (batch, count, 1)),
    )
    return np.concatenate([classes, scores / 32, corners, others], 2).astype("float32")


def filled(rows, shape, dtype="float32"):
    result = np.full(shape, -1, dtype)
    for image, kept in zip(result, rows, strict=True):
        image[: len(kept)] = np.reshape(kept, (len(kept), *shape[2:]))
    return result


@pytest.mark.parametrize(("id_index", "score_index"), [(0, 1), (-1, 0)])
def test_valid_counts(id_index, score_index):
    data = detections(0)[..., 1 - score_index :].copy()
    valid = [
        [
            n
            for n, row in enumerate(image)
            if row[score_index] > 0.25 and (id_index < 0 or row[0] >= 0)
        ]
        for image in data
    ]
    expected = [
        np.int32(list(map(len, valid))),
        filled([image[kept] for image, kept in zip(data, valid, strict=True)], data.shape),
        filled(valid, data.shape[:2], "int32"),
    ]
    check(lambda x: vision.get_valid_counts(x, 0.25, id_index, score_index), [data], expected, 0)


def overlap(first, second, margin=0):
    lows, highs = np.maximum(first[:2], second[:2]), np.minimum(first[2:], second[2:])
    shared = (highs - lows + margin).clip(0).prod()
    union = sum((box[2:] - box[:2] + margin).prod() for box in (first, second)) - shared
    return shared / union if union > 0 else 0


def suppressed(rows, count, most=-1, threshold=0.5, force=False, top_k=-1, has_classes=True):
    """For each place in the result, the number of the row that stands there, or None."""
    if threshold <= 0:
        return list(range(count))
    order = np.argsort(-rows[:count, 1], kind="stable")[: top_k if top_k > 0 else None]
    boxes = np.sort(rows[:, 2:].reshape(-1, 2, 2), 1).reshape(-1, 4)
    places, survivors = [], []
    for n in order:
        rivals = [
            s
            for s in survivors
            if not has_classes or (rows[s, 0] >= 0 and (force or rows[s, 0] == rows[n, 0]))
        ]
        is_beaten = rows[n, 1] > 0 and any(overlap(boxes[n], boxes[s]) >= threshold for s in rivals)
        places.append(None if is_beaten or len(survivors) == most else n)
        survivors += [n] * int(places[-1] is not None and rows[n, 1] > 0)
    return places


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"most": 5, "threshold": 0.25},
        {"force": True, "top_k": 40},
        {"has_classes": False, "threshold": 0.125},
        {"threshold": 0},
    ],
)
def test_suppression(settings):
    data, counts = detections(1), np.int32([70, 41])
    indices = np.random.default_rng(0).permutation(140).reshape(2, 70).astype("int32") // 2
    places = [suppressed(rows, count, **settings) for rows, count in zip(data, counts, strict=True)]
    kept = [[n for n in image if n is not None] for image in places]
    names = {
        "most": "max_output_size",
        "threshold": "iou_threshold",
        "force": "force_suppress",
        "top_k": "top_k",
    }
    keywords = {names[key]: value for key, value in settings.items() if key in names}
    keywords["id_index"] = 0 if settings.get("has_classes", True) else -1

    def make(*tensors):
        return relay.Tuple(
            [
                *vision.non_max_suppression(*tensors, **keywords),
                vision.non_max_suppression(*tensors, return_indices=False, **keywords),
                vision.non_max_suppression(
                    *tensors, return_indices=False, invalid_to_bottom=True, **keywords
                ),
            ]
        )

    images = range(len(data))
    expected = [
        filled([indices[i][kept[i]] for i in images], indices.shape, "int32"),
        np.int32([[len(image)] for image in kept]),
        filled(
            [[[-1] * 6 if n is None else data[i, n] for n in places[i]] for i in images], data.shape
        ),
        filled([[data[i, n] for n in kept[i] if data[i, n, 0] >= 0] for i in images], data.shape),
    ]
    check(make, [data, counts, indices], expected, 0)


@pytest.mark.parametrize(("steps", "clip"), [((-1, -1), False), ((0.3, 0.15), True)])
def test_priors(steps, clip):
    sizes, ratios, offsets, (height, width) = (0.3, 0.7), (1, 2, 0.5), (0.25, 0.5), (3, 5)
    boxes = []
    for y, x in np.ndindex(height, width):
        centre_y = (y + offsets[0]) * (steps[0] if steps[0] > 0 else 1 / height)
        centre_x = (x + offsets[1]) * (steps[1] if steps[1] > 0 else 1 / width)
        for size, ratio in [(size, 1) for size in sizes] + [(sizes[0], r) for r in ratios[1:]]:
            w, h = size * height / width * math.sqrt(ratio) / 2, size / math.sqrt(ratio) / 2
            boxes.append([centre_x - w, centre_y - h, centre_x + w, centre_y + h])
    expected = np.float32([boxes]).clip(*((0, 1) if clip else (None, np.inf)))
    data = normal(2, 3, height, width)
    check(lambda x: vision.multibox_prior(x, sizes, ratios, steps, offsets, clip), [data], expected)


@pytest.mark.parametrize(("clip", "keep_background"), [(True, False), (False, False), (True, True)])
def test_decoding_locations(clip, keep_background):
    random = np.random.default_rng(0)
    probabilities, shifts = random.random((2, 4, 19), "float32"), normal(2, 19 * 4)
    anchors = np.sort(random.random((1, 19, 2, 2), "float32"), 2).reshape(1, 19, 4)
    rows = [[], []]
    for image, n in np.ndindex(2, 19):
        candidates = probabilities[image, int(not keep_background) :, n]
        is_sure = candidates.max() >= 0.7
        low, high, shift = anchors[0, n, :2], anchors[0, n, 2:], shifts[image, 4 * n : 4 * n + 4]
        centre = shift[:2] * (0.1, 0.15) * (high - low) + (low + high) / 2
        half = np.exp(shift[2:] * (0.2, 0.3)) * (high - low) / 2
        box = np.concatenate([centre - half, centre + half])
        if is_sure or keep_background:
            rows[image].append(
                [
                    candidates.argmax() * is_sure,
                    candidates.max(),
                    *(box.clip(0, 1) if clip else box),
                ]
            )
    check(
        lambda *v: vision.multibox_transform_loc(
            *v, clip, 0.7, (0.1, 0.15, 0.2, 0.3), keep_background
        ),
        [probabilities, shifts, anchors],
        [filled(rows, (2, 19, 6)), np.int32(list(map(len, rows)))],
    )


FEATURES = normal(2, 5, 9, 11)
REGIONS = np.float32(
    [
        [0, 1, 2, 15, 13],
        [1, -6, -3, 7.3, 30],
        [1, 8, 8, 8, 8],
        [0, 30, 30, 40, 40],
        [0, 0, 0, 12, 12],
    ]
)


def bilinear(image, y, x):
    height, width = image.shape[1:]
    if not (-1 <= y <= height and -1 <= x <= width):
        return np.zeros(len(image))
    along_x = [[np.interp(x, range(width), row) for row in plane] for plane in image]
    return np.array([np.interp(y, range(height), column) for column in along_x])


@pytest.mark.parametrize(
    ("mode", "ratio", "layout"), [("avg", -1, "NCHW"), ("max", 2, "NCHW"), ("avg", 2, "NHWC")]
)
def test_roi_align(mode, ratio, layout):
    expected = np.zeros((len(REGIONS), 5, 3, 2), "float32")
    for n, row, column in np.ndindex(len(REGIONS), 3, 2):
        left, top, right, bottom = REGIONS[n, 1:] * 0.5
        height, width = max(bottom - top, 1) / 3, max(right - left, 1) / 2
        counts = (ratio, ratio) if ratio > 0 else (math.ceil(height), math.ceil(width))
        samples = [
            bilinear(
                FEATURES[int(REGIONS[n, 0])],
                top + (row + (i + 0.5) / counts[0]) * height,
                left + (column + (j + 0.5) / counts[1]) * width,
            )
            for i, j in np.ndindex(counts)
        ]
        expected[n, :, row, column] = (np.mean if mode == "avg" else np.max)(samples, 0)
    order = ["NCHW".index(letter) for letter in layout]
    arrays = [FEATURES.transpose(order), REGIONS]
    check(
        lambda *v: vision.roi_align(*v, (3, 2), 0.5, ratio, layout, mode),
        arrays,
        expected.transpose(order),
    )


def test_roi_pool():
    expected = np.zeros((len(REGIONS), 5, 7, 3), "float32")
    for n, row, column in np.ndindex(len(REGIONS), 7, 3):
        scaled = REGIONS[n, 1:] * 0.5
        left, top, right, bottom = (np.sign(scaled) * np.floor(abs(scaled) + 0.5)).astype(int)
        height, width = max(bottom - top + 1, 1), max(right - left + 1, 1)
        ys = np.clip([top + row * height // 7, top - (-(row + 1) * height // 7)], 0, 9)
        xs = np.clip([left + column * width // 3, left - (-(column + 1) * width // 3)], 0, 11)
        window = FEATURES[int(REGIONS[n, 0]), :, slice(*ys), slice(*xs)]
        expected[n, :, row, column] = window.max((1, 2)) if window.size else 0
    check(lambda *v: vision.roi_pool(*v, (7, 3), 0.5), [FEATURES, REGIONS], expected, 0)


@pytest.mark.parametrize(("iou_loss", "before", "after"), [(False, 60, 12), (True, -1, 200)])
def test_proposals(iou_loss, before, after):
    scales, ratios, stride, least, (height, width) = (2, 4), (0.5, 1, 2), 8, 14, (4, 5)
    scores = np.random.default_rng(0).random((2, 12, height, width), "float32")
    deltas = normal(2, 24, height, width) * (4 if iou_loss else 0.3)
    infos, expected = np.float32([[32, 40, 1], [27, 35, 0.5]]), []
    for image, (image_height, image_width, zoom) in enumerate(infos):
        boxes, merits = [], []
        for y, x in np.ndindex(height, width):
            for k, (ratio, scale) in enumerate(itertools.product(ratios, scales)):
                base = round(math.sqrt(stride * stride // ratio))
                size = np.array([base, math.floor(base * ratio + 0.5)]) * scale
                centre, delta = (
                    np.array([x, y]) * stride + (stride - 1) / 2,
                    deltas[image, 4 * k : 4 * k + 4, y, x],
                )
                if not iou_loss:
                    centre, size = centre + delta[:2] * size, size * np.exp(delta[2:])
                box = (
                    np.concatenate([centre - (size - 1) / 2, centre + (size - 1) / 2])
                    + delta * iou_loss
                )
                box = box.clip(0, [image_width - 1, image_height - 1] * 2)
                is_small = (box[2:] - box[:2] + 1 < least * zoom).any()
                is_outside = y >= image_height // stride or x >= image_width // stride
                boxes.append(box + is_small * least * zoom / 2 * np.array([-1, -1, 1, 1]))
                merits.append(-1 if is_small or is_outside else scores[image, 6 + k, y, x])
        kept = []
        for n in np.argsort(np.negative(merits), kind="stable")[: before if before > 0 else None]:
            kept += [boxes[n]] * all(overlap(boxes[n], box, margin=1) <= 0.6 for box in kept)
        expected += [[image, *box] for box in itertools.islice(itertools.cycle(kept), after)]
    settings = (scales, ratios, stride, 0.6, before, after, least, iou_loss)
    check(lambda *v: vision.proposal(*v, *settings), [scores, deltas, infos], np.float32(expected))


def test_yolo_reorg():
    """Darknet's loop, which takes the input for a tensor of a quarter of the channels."""
    data = normal(2, 8, 4, 6)
    expected, source = np.zeros_like(data), data.reshape(2, 2, 8, 12)
    for channel, y, x in np.ndindex(8, 4, 6):
        offset = channel // 2
        expected[:, channel, y, x] = source[:, channel % 2, 2 * y + offset // 2, 2 * x + offset % 2]
    check(lambda x: vision.yolo_reorg(x, 2), [data], expected.reshape(2, 32, 2, 3), 0)
