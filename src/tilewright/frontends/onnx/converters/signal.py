"""Fourier transforms and mel filters. A last axis holds a real part, and perhaps an imaginary."""

import math

import numpy as np
from numpy.fft import fft  # now, since `np.fft` would import it when a fork may come

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder, normal_axis
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import concatenate, take
from tilewright.frontends.onnx.converters.products import matmul
from tilewright.frontends.onnx.registry import converts
from tilewright.frontends.onnx.tensors import dtype_name
from tilewright.graph.ir import Node, constant
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import movement, strided
from tilewright.operators.elementwise import add, divide, multiply
from tilewright.runtime.memory import Array, check_fits

# Up to this length, one matrix product beats several smaller ones with passes between them.
_MOST_DIRECT = 128
# The bytes that an element of a table takes while that is computed.
_TABLE_BYTES = 64


def _table(build: Builder, values: Array, like: Node) -> Node:
    return constant(np.ascontiguousarray(values, dtypes.to_numpy(like.dtype)), build.name)


def _roots(exponents: Array, order: int) -> Array:
    """Powers of exp(-2 pi i / order). Reducing the integers first keeps the angles accurate."""
    return np.exp(-2j * np.pi * (exponents % order) / order)


def _rotated(build: Builder, x: Node, factors: Array) -> Node:
    """`x` times complex constants."""

    def scaled(node: Node, real: Array, imaginary: Array) -> Node:
        return build(multiply, node, _table(build, np.stack([real, imaginary], axis=-1), x))

    if x.shape[-1] == 1:
        return scaled(x, factors.real, factors.imag)
    swapped = take(build, x, x.rank - 1, 1, 2, -1)
    return build(
        add, scaled(x, factors.real, factors.real), scaled(swapped, -factors.imag, factors.imag)
    )


def _resized(build: Builder, x: Node, axis: int, size: int) -> Node:
    padding = [(0, index.plain(size - own) if n == axis else 0) for n, own in enumerate(x.shape)]
    return x if x.shape[axis] == size else build(movement.pad, x, padding=tuple(padding), fill=0)


def _transform(build: Builder, x: Node, length: int, bins: int, sign: int) -> Node:
    """The first `bins` sums along the axis before the last. `sign` is -1 for the inverse."""
    *outer, _, parts = x.shape
    if length <= _MOST_DIRECT:
        roots = _roots(sign * np.outer(np.arange(length), np.arange(bins)), length)
        rows = np.stack([roots, 1j * roots][: build.fixed(parts, "number of parts")], axis=1)
        matrix = np.stack([rows.real, rows.imag], axis=-1).reshape(-1, 2 * bins)
        sums = matmul(build, build.reshape(x, (*outer, length * parts)), _table(build, matrix, x))
        return build.reshape(sums, (*outer, bins, 2))
    first = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if first == 1:
        return _by_convolution(build, x, length, bins, sign)
    # Cooley and Tukey: transform the columns of a matrix, rotate, and transform its rows.
    second = length // first
    x = build.move_axis(build.reshape(x, (*outer, first, second, parts)), -3, -2)
    x = _transform(build, x, first, first, sign)
    x = _rotated(build, x, _roots(sign * np.outer(np.arange(second), np.arange(first)), length))
    kept = -(-bins // first)
    x = _transform(build, build.move_axis(x, -3, -2), second, kept, sign)
    x = build.reshape(build.move_axis(x, -3, -2), (*outer, kept * first, 2))
    return take(build, x, len(outer), 0, bins)


def _by_convolution(build: Builder, x: Node, length: int, bins: int, sign: int) -> Node:
    """Bluestein's method for a prime length: a longer convolution with a chirp."""
    axis, padded = x.rank - 2, 1 << (2 * length - 2).bit_length()
    chirp = _roots(sign * np.arange(length) ** 2, 2 * length)
    taps = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    x = _transform(
        build, _resized(build, _rotated(build, x, chirp), axis, padded), padded, padded, 1
    )
    x = _transform(build, _rotated(build, x, fft(taps) / padded), padded, bins, -1)
    return _rotated(build, x, chirp[:bins])


def _fourier(build: Builder, x: Node, length: int, *, inverse: int, onesided: int) -> Node:
    """Along the axis before the last, which is cut or padded to fit."""
    axis, half = x.rank - 2, length // 2 + 1
    parts = build.fixed(x.shape[-1], "last axis")
    if parts not in (1, 2) or not dtypes.is_float(x.dtype):
        raise Error("its signal must be floats, with a last axis of 1 (real) or 2 (complex)")
    if length < 1:
        raise Error(f"its length must be at least 1, not {length}")
    if onesided and parts != (2 if inverse else 1):
        raise Error("a one-sided transform is from a real signal, or back from a complex spectrum")
    check_fits(length * _TABLE_BYTES, f"A transform of length {length}")
    x = _resized(build, x, axis, half if onesided and inverse else length)
    if not inverse:
        return _transform(build, x, length, half if onesided else length, 1)
    if onesided:
        mirrored = take(build, x, axis, length - half, length - half, -1)
        conjugates = build(multiply, mirrored, _table(build, np.array([1, -1]), x))
        x = concatenate(build, x, conjugates, axis=axis)
    x = build(divide, _transform(build, x, length, length, -1), length)
    return take(build, x, axis + 1, 0, 1) if onesided else x


def _integer(build: Builder, node: Node, role: str) -> int:
    """A number that decides which tables there are."""
    if len(values := build.integers(node, role)) != 1:
        raise Error(f"its {role} must be one number")
    return values[0]


@converts("DFT", since=17)
def _dft(
    build: Builder,
    x: Node,
    length: Node | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Node:
    if (axis := normal_axis(axis, x.rank)) == x.rank - 1:
        raise Error("its last axis holds real and imaginary parts, and cannot be transformed")
    if length is not None:
        size = _integer(build, length, "length")
    else:
        size = build.fixed(x.shape[axis], "length")
        size = 2 * (size - 1) if onesided and inverse else size
    result = _fourier(build, build.move_axis(x, axis, -2), size, inverse=inverse, onesided=onesided)
    return build.move_axis(result, -2, axis)


@converts("DFT", since=20)
def _dft_with_axis_input(
    build: Builder,
    x: Node,
    length: Node | None = None,
    axis: Node | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Node:
    along = -2 if axis is None else _integer(build, axis, "axis")
    return _dft(build, x, length, axis=along, inverse=inverse, onesided=onesided)


@converts("STFT", since=17)
def _stft(
    build: Builder,
    signal: Node,
    frame_step: Node,
    window: Node | None = None,
    frame_length: Node | None = None,
    *,
    onesided: int = 1,
) -> Node:
    if signal.rank == 2:  # PyTorch leaves the last axis of a real signal out
        signal = build.reshape(signal, (*signal.shape, 1))
    if signal.rank != 3 or (window is not None and window.rank != 1):
        raise Error("its signal needs 3 axes, and its window 1")
    if (step := _integer(build, frame_step, "frame step")) < 1:
        raise Error(f"its frame step must be at least 1, not {step}")
    implied: Size = signal.shape[1] if window is None else window.shape[0]
    length = build.fixed(
        implied if frame_length is None else _integer(build, frame_length, "frame length"),
        "frame length",
    )
    if length < 1:
        raise Error(f"its frame length must be at least 1, not {length}")
    spare = build.natural(signal.shape[1] - length, "signal's length beyond one frame")
    count = index.plain(index.maximum(spare // step + 1, 0))
    x = build(strided.frames, signal, count=count, length=length, step=step)
    if window is not None:
        x = build(multiply, x, build.reshape(build.assume_shape(window, (length,)), (length, 1)))
    return _fourier(build, x, length, inverse=0, onesided=onesided)


@converts("MelWeightMatrix", since=17)
def _mel_weight_matrix(
    build: Builder,
    band_count: Node,
    length: Node,
    sample_rate: Node,
    lower_edge: Node,
    upper_edge: Node,
    *,
    output_datatype: int = 1,
) -> Node:
    bands = _integer(build, band_count, "number of bands")
    size, rate = _integer(build, length, "length"), _integer(build, sample_rate, "sample rate")
    edges = np.array([build.number(edge, "edge") for edge in (lower_edge, upper_edge)])
    if bands < 0 or size < 1 or rate < 1:
        raise Error("its number of bands, length and sample rate must be positive")
    bins = size // 2 + 1
    if not 0 <= edges[0] <= edges[1] < bins * rate / (size + 1):
        raise Error(f"its edges {edges.tolist()} must rise from 0 to at most half the sample rate")
    check_fits(bins * (bands + 2) * _TABLE_BYTES, f"A matrix of {bins} by {bands} mel weights")
    # As in ONNX's own cases, the last corner falls one step short of the upper edge.
    lowest, highest = (2595 * math.log10(1 + edge / 700) for edge in edges)
    mels = np.linspace(lowest, highest, bands + 2, endpoint=False)
    corners = np.floor((size + 1) * 700 * (10 ** (mels / 2595) - 1) / rate)
    low, peak, high, at = corners[:-2], corners[1:-1], corners[2:], np.arange(bins)[:, None]
    rising, falling = (
        (at - low) / np.maximum(peak - low, 1),
        (high - at) / np.maximum(high - peak, 1),
    )
    weights = np.where(at == peak, 1, np.maximum(np.minimum(rising, falling), 0))
    return cast(build, constant(weights, build.name), dtype_name(output_datatype))
