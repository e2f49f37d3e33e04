"""Tiny models of sound and images with the structure of deployed files, each with its feeds."""

import numpy as np
from models import Net
from onnx import numpy_helper
from twin_parts import FLOAT, INT64, MICROSOFT, convolve, declare, gelu, shape, size, weights

PHONEMES, CHANNELS = 20, 8


def _mask_up_to(net, lengths, longest):
    is_inside = net.Less(net.Unsqueeze(net.Range(0, longest, 1), [0]), net.Unsqueeze(lengths, [1]))
    return net.Cast(net.Unsqueeze(is_inside, [1]), to=FLOAT)


def _spline(net, x, parameters):
    """Changes only the values within bounds, as `y[inside] = f(x[inside])` does in torch."""
    is_inside = net.And(net.GreaterOrEqual(x, -0.5), net.LessOrEqual(x, 0.5))
    inside, outside = (
        net.Transpose(net.NonZero(mask), perm=[1, 0]) for mask in (is_inside, net.Not(is_inside))
    )
    chosen = net.Unsqueeze(net.GatherND(x, inside), [-1])
    edges = net.Sub(net.CumSum(net.Softmax(net.GatherND(parameters, inside), axis=-1), -1), 0.5)
    bins = net.ReduceSum(net.Cast(net.GreaterOrEqual(chosen, edges), to=INT64), [-1])
    changed = net.Softplus(net.Add(net.GatherElements(edges, bins, axis=-1), chosen))
    y = net.ScatterND(net.ConstantOfShape(net.Shape(x)), outside, net.GatherND(x, outside))
    return net.ScatterND(y, inside, net.Reshape(changed, [-1]))


def vits_voice():
    """As Piper's: noise goes into each phoneme's duration, and so into the length of the sound."""
    net = Net(15)
    text = declare(net, "input", np.int64, "batch", "phonemes")
    mask = _mask_up_to(net, declare(net, "input_lengths", np.int64, "batch"), size(net, text, 1))
    scales = declare(net, "scales", np.float32, 3)
    noise, slowness, duration_noise = (net.Gather(scales, number) for number in range(3))
    embedded = net.Gather(net.normal(PHONEMES, CHANNELS), text)
    x = net.Mul(net.Transpose(embedded, perm=[0, 2, 1]), mask)
    blank = net.ConstantOfShape(shape(net, size(net, x, 0), 1, size(net, x, 2)))
    drawn = net.Mul(net.RandomNormalLike(blank, dtype=FLOAT), duration_noise)
    logarithms = net.Add(drawn, convolve(net, x, CHANNELS, 1, 3, pads=[1, 1]))
    logarithms = _spline(net, logarithms, net.Unsqueeze(embedded, [1]))
    durations = net.Ceil(net.Mul(net.Mul(net.Exp(logarithms), mask), slowness))
    lengths = net.Cast(net.Clip(net.ReduceSum(durations, [1, 2], keepdims=0), 1.0, None), to=INT64)
    frame_mask = _mask_up_to(net, lengths, net.ReduceMax(lengths, keepdims=0))
    frames = size(net, frame_mask, 2)
    ends = net.Unsqueeze(net.Reshape(net.CumSum(durations, -1), [-1]), [1])
    is_before = net.Less(net.Range(0.0, net.Cast(frames, to=FLOAT), 1.0), ends)
    path = net.Cast(is_before, to=FLOAT)
    path = net.Reshape(path, shape(net, size(net, x, 0), size(net, x, 2), frames))
    path = net.Sub(path, net.Slice(net.Pad(path, [0, 1, 0, 0, 0, 0]), [0], [-1], [1]))
    means = net.MatMul(x, path)
    z = net.Add(means, net.Mul(net.RandomNormalLike(means, dtype=FLOAT), noise))
    filters = weights(net, CHANNELS, 4, 8, fan_in=2 * CHANNELS)
    y = net.ConvTranspose(net.Mul(z, frame_mask), filters, strides=[4], pads=[2, 2])
    y = convolve(net, net.LeakyRelu(y, alpha=0.1), 4, 1, 3, dilations=[2], pads=[2, 2])
    feeds = [
        {
            "input": net.random.integers(PHONEMES, size=(len(counts), max(counts))),
            "input_lengths": np.array(counts),
            "scales": np.float32([0, 2, 0]),
        }
        for counts in ([200], [1], [5, 12])
    ]
    return net.model(net.Unsqueeze(net.Tanh(y), [1])), feeds


def _bidirectional_lstm(net, x, is_quantised):
    gates, hidden = 2 * CHANNELS, CHANNELS // 2
    matrices = [net.random.integers(-60, 60, (2, gates, n), np.int8) for n in (CHANNELS, hidden)]
    scales, bias = np.float32([0.01, 0.012]), net.normal(2, 2 * gates, scale=0.1)
    state = net.ConstantOfShape(shape(net, 2, size(net, x, 1), hidden))
    options = {"direction": "bidirectional", "hidden_size": hidden, "outputs": 3}
    if is_quantised:
        inputs = *(each.swapaxes(1, 2) for each in matrices), bias, None, state, state, None
        steps = [scales, np.zeros(2, np.int8)] * 2
        y, _, _ = net.DynamicQuantizeLSTM(x, *inputs, *steps, **options, **MICROSOFT)
    else:
        matrices = [each * scales[:, None, None] for each in matrices]
        y, _, _ = net.LSTM(x, *matrices, bias, None, state, state, **options)
    return net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])


def _harmonic_magnitudes(net, pitch, stretch):
    """The pitch is stretched, shrunk by a scale that float32 cannot hold, and stretched again."""

    def resize(x, scale, **options):
        return net.Resize(x, None, np.float32([1, 1, scale]), nearest_mode="floor", **options)

    steps = resize(pitch, stretch, mode="nearest", coordinate_transformation_mode="asymmetric")
    steps = resize(net.Sub(steps, net.Floor(steps)), 1 / stretch, mode="linear")
    wave = net.Sin(resize(net.CumSum(steps, 2), stretch, mode="linear"))
    wave = net.Pad(wave, [0, 0, 10, 0, 0, 10], mode="reflect")
    wave = net.Reshape(wave, shape(net, size(net, wave, 1), size(net, wave, 2)))
    spectrum = net.Transpose(net.STFT(wave, 5, np.float32(np.hanning(20)), 20), perm=[0, 2, 1, 3])
    return net.Sqrt(net.Add(*(net.Pow(net.Gather(spectrum, n, axis=3), 2.0) for n in range(2))))


def _inverse_stft(net, x):
    """It divides by the window wherever that is not zero, up to a length that comes from data."""
    sound = net.Squeeze(net.ConvTranspose(x, weights(net, 11, 1, 20, fan_in=44), strides=[5]), [1])
    window = net.Slice(np.float32(np.hanning(20)), [0], shape(net, size(net, sound, 1)))
    places = net.Transpose(net.NonZero(net.Greater(window, 1e-3)), perm=[1, 0])
    divided = net.Div(net.Gather(sound, places, axis=1), net.Gather(window, places))
    indices = net.Concat(net.Expand([0], net.Shape(places)), places, axis=-1)
    return net.Slice(net.ScatterND(sound, indices, net.Reshape(divided, [-1])), [10], [-10], [1])


def styled_voice(is_quantised=False):
    """As Kokoro: durations from an LSTM, a norm that the style scales, and a vocoder on an STFT."""
    net = Net(20)
    text = declare(net, "input_ids", np.int64, 1, "length")
    style, speed = declare(net, "style", np.float32, 1, 6), declare(net, "speed", np.float32, 1)
    x = net.Transpose(net.Gather(net.normal(PHONEMES, CHANNELS), text), perm=[1, 0, 2])
    # Quantisation must not change the length, so the durations are taken before the LSTM.
    durations = net.Div(net.ReduceSum(net.Sigmoid(x), [1, 2], keepdims=0), speed)
    ends = net.CumSum(net.Cast(net.Clip(net.Round(durations), 1.0, None), to=INT64), 0)
    frames = net.Unsqueeze(net.Range(0, net.Gather(ends, -1), 1), [0])
    starts = net.Concat([0], net.Slice(ends, [0], [-1]), axis=0)
    has_begun = net.GreaterOrEqual(frames, net.Unsqueeze(starts, [1]))
    path = net.Cast(net.And(has_begun, net.Less(frames, net.Unsqueeze(ends, [1]))), to=FLOAT)
    pitch = net.MatMul(net.Mul(net.Reshape(durations, [1, 1, -1]), 0.01), path)
    x = net.MatMul(net.Transpose(_bidirectional_lstm(net, x, is_quantised), perm=[1, 2, 0]), path)
    x = net.Sub(x, net.ReduceMean(x, [2]))
    x = net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), [2]), 1e-5)))
    x = net.Mul(x, net.Reshape(net.Gemm(style, net.normal(CHANNELS, 6), transB=1), [1, -1, 1]))
    options = {"group": CHANNELS, "strides": [2], "pads": [1, 1], "output_padding": [1]}
    x = net.ConvTranspose(x, net.normal(CHANNELS, 1, 3, scale=0.3), **options)
    x = net.ConvTranspose(x, weights(net, CHANNELS, 11, 7, fan_in=16), strides=[3], pads=[2, 2])
    x = net.Add(
        net.Pad(x, [0, 0, 1, 0, 0, 0], mode="reflect"), _harmonic_magnitudes(net, pitch, 30)
    )
    sound = _inverse_stft(net, net.Add(x, net.Pow(net.Sin(x), 2.0)))
    feeds = [
        {
            "input_ids": net.random.integers(PHONEMES, size=(1, length)),
            "style": net.normal(1, 6),
            "speed": np.float32([speed]),
        }
        for length, speed in [(3, 1), (17, 1.3), (6, 0.5)]
    ]
    return net.model(sound), feeds


def speech_recogniser():
    """As wav2vec2: strides that nest divisions of the length, and a wide, even, grouped window."""
    net = Net(18)
    x = net.Unsqueeze(declare(net, "input_values", np.float32, "batch", "samples"), [1])
    x = convolve(net, x, 1, CHANNELS, 10, strides=[5])
    ones = np.ones(CHANNELS, np.float32)
    normalised = net.InstanceNormalization(net.Reshape(x, [0, CHANNELS, -1]), ones, 0 * ones)
    x = net.Mul(net.Reshape(normalised, net.Shape(x)), net.normal(CHANNELS, 1))
    for window in (3, 3, 2):
        x = convolve(net, gelu(net, x), CHANNELS, CHANNELS, window, strides=[2])
    direction = net.constant(net.normal(CHANNELS, CHANNELS // 2, 16))
    filters = net.Div(direction, net.ReduceL2(direction, [0, 1]))
    positions = net.Slice(net.Conv(x, filters, group=2, pads=[8, 8]), [0], [-1], [2])
    x = net.LayerNormalization(net.Transpose(net.Add(x, positions), perm=[0, 2, 1]), ones)
    y = net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))), x)
    sizes = [(1, 60), (1, 1600), (2, 503)]
    return net.model(y), [{"input_values": net.normal(*each)} for each in sizes]


def _anchors(net, features, stride):
    """The centre of each cell, and its stride."""
    height, width = size(net, features, 2), size(net, features, 3)
    y, x = (net.Add(net.Cast(net.Range(0, n, 1), to=FLOAT), 0.5) for n in (height, width))
    grid = net.Concat(net.Shape(y), net.Shape(x), axis=0)
    lines = net.Reshape(x, [1, -1]), net.Reshape(y, [-1, 1])
    centres = net.Concat(*(net.Unsqueeze(net.Expand(line, grid), [-1]) for line in lines), axis=-1)
    filling = numpy_helper.from_array(np.float32([stride]))
    strides = net.ConstantOfShape(shape(net, net.Mul(height, width), 1), value=filling)
    return net.Reshape(centres, [-1, 2]), strides


def detector():
    """As YOLO11 with open sizes: two scales that must fit together, and anchors made from them."""
    net, bins, classes = Net(18), 4, 3
    images = declare(net, "images", np.float32, "batch", 3, "height", "width")
    halving = {"strides": [2, 2], "pads": [1] * 4}
    fine = convolve(net, images, 3, CHANNELS, 3, 3, **halving)
    coarse = convolve(net, net.Mul(fine, net.Sigmoid(fine)), CHANNELS, CHANNELS, 3, 3, **halving)
    coarse = net.MaxPool(coarse, kernel_shape=[5, 5], pads=[2] * 4)
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    fine = net.Concat(net.Resize(coarse, None, np.float32([1, 1, 2, 2]), **options), fine, axis=1)
    batch, outputs = size(net, images, 0), 4 * bins + classes
    heads = [convolve(net, x, n * CHANNELS, outputs, 1, 1) for x, n in [(fine, 2), (coarse, 1)]]
    cells = net.Concat(*(net.Reshape(x, shape(net, batch, outputs, -1)) for x in heads), axis=-1)
    sides, scores = net.Split(cells, [4 * bins, classes], axis=1, outputs=2)
    count = size(net, sides, 2)
    sides = net.Transpose(net.Reshape(sides, shape(net, batch, 4, bins, count)), perm=[0, 2, 1, 3])
    sides = net.Conv(net.Softmax(sides, axis=1), np.float32(range(bins)).reshape(1, bins, 1, 1))
    sides = net.Reshape(sides, shape(net, batch, 4, count))
    centres, strides = (
        net.Transpose(net.Concat(*parts, axis=0))
        for parts in zip(_anchors(net, fine, 2), _anchors(net, coarse, 4), strict=True)
    )
    low = net.Sub(centres, net.Slice(sides, [0], [2], [1]))
    high = net.Add(centres, net.Slice(sides, [2], [4], [1]))
    output = net.Concat(
        net.Mul(net.Concat(low, high, axis=1), strides), net.Sigmoid(scores), axis=1
    )
    sizes = [(1, 3, 32, 32), (2, 3, 12, 20), (1, 3, 4, 4)]
    return net.model(output), [{"images": net.normal(*each)} for each in sizes]
