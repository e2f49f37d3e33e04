"""Operators that draw random numbers, and Dropout."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.registry import converts
from tilewright.frontends.onnx.tensors import dtype_name
from tilewright.graph.ir import Node, constant
from tilewright.loops import index
from tilewright.loops.expr import Shape
from tilewright.operators import elementwise, movement, reductions, scans
from tilewright.operators.elementwise import add, multiply, subtract
from tilewright.operators.random import fraction, scramble

_FLOAT, _INT32 = 1, 6  # ONNX's numbers for the types


def _key(build: Builder, seed: float | None) -> Node:
    """It differs for each run and each iteration. As in ONNX Runtime, a seed decides the rest."""
    build.draw_count += 1
    entropy, run = (build.reshape(take(build, build.draws, 0, n, 1), ()) for n in range(2))
    if seed is None:
        key = build(scramble, entropy, build.draw_count)
    else:
        key = build(scramble, constant(np.float64(seed).view(np.uint64)), 0)
    for counter in filter(None, [run, *(scope.iteration for scope in build.scopes)]):
        key = build(scramble, key, cast(build, counter, "uint64"))
    return key


def _fractions(build: Builder, key: Node, shape: Shape, dtype: str) -> Node:
    """Uniform in [0, 1), in the type in which `dtype` is computed."""
    if not dtypes.is_float(real := dtypes.working_type(dtype)):
        raise Error(f"it can draw only floats, not {dtype}")
    counters = build(movement.positions, size=index.product(shape), dtype="uint64")
    return build.reshape(build(fraction, build(scramble, key, counters), dtype=real), shape)


def _uniform(
    build: Builder, shape: Shape, dtype: str, low: float, high: float, seed: float | None
) -> Node:
    fractions = _fractions(build, _key(build, seed), shape, dtype)
    return cast(build, build(add, build(multiply, fractions, high - low), low), dtype)


def _normal(
    build: Builder, shape: Shape, dtype: str, mean: float, scale: float, seed: float | None
) -> Node:
    """By the Box-Muller transform."""
    key = _key(build, seed)
    first, second = (_fractions(build, build(scramble, key, n), shape, dtype) for n in range(2))
    squared = build(multiply, build(elementwise.log, build(subtract, 1, first)), -2)
    cosine = build(elementwise.cos, build(multiply, second, 2 * math.pi))
    standard = build(multiply, build(elementwise.sqrt, squared), cosine)
    return cast(build, build(add, build(multiply, standard, scale), mean), dtype)


def _sizes(build: Builder, shape: Sequence[int]) -> Shape:
    return tuple(build.natural(size, "size") for size in shape)


def _type_like(x: Node, dtype: int | None) -> str:
    return x.dtype if dtype is None else dtype_name(dtype)


@converts("RandomUniform")
def _random_uniform(
    build: Builder,
    *,
    shape: Sequence[int],
    dtype: int = _FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Node:
    return _uniform(build, _sizes(build, shape), dtype_name(dtype), low, high, seed)


@converts("RandomUniformLike", keeps_types=True)
def _random_uniform_like(
    build: Builder,
    x: Node,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Node:
    return _uniform(build, x.shape, _type_like(x, dtype), low, high, seed)


@converts("RandomNormal")
def _random_normal(
    build: Builder,
    *,
    shape: Sequence[int],
    dtype: int = _FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Node:
    return _normal(build, _sizes(build, shape), dtype_name(dtype), mean, scale, seed)


@converts("RandomNormalLike", keeps_types=True)
def _random_normal_like(
    build: Builder,
    x: Node,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Node:
    return _normal(build, x.shape, _type_like(x, dtype), mean, scale, seed)


def _happens(build: Builder, chance: Node, shape: Shape, seed: float | None) -> Node:
    fractions = _fractions(build, _key(build, seed), shape, chance.dtype)
    return build(elementwise.less, fractions, cast(build, chance, fractions.dtype))


@converts("Bernoulli", keeps_types=True)
def _bernoulli(
    build: Builder, chances: Node, *, dtype: int | None = None, seed: float | None = None
) -> Node:
    return cast(build, _happens(build, chances, chances.shape, seed), _type_like(chances, dtype))


@converts("Multinomial")
def _multinomial(
    build: Builder,
    scores: Node,
    *,
    dtype: int = _INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Node:
    """`scores` are logarithms of chances. A draw is the number of running totals that it passes."""
    if scores.rank != 2 or sample_size < 1 or not dtypes.is_integer(dtype_name(dtype)):
        raise Error("it needs a matrix, a positive sample_size and an integer dtype")
    batch, classes = scores.shape
    build.require(index.less(0, classes), "at least one class")
    chances = build.reshape(build(reductions.softmax, scores), (batch, classes, 1))
    totals = build(
        scans.scan, cast(build, chances, "float64"), combiner="sum", exclusive=False, reverse=False
    )
    fractions = _fractions(build, _key(build, seed), (batch, 1, sample_size), "float64")
    draws = build(multiply, fractions, take(build, totals, 1, classes - 1, 1))
    passed = cast(build, build(elementwise.less_equal, totals, draws), dtype_name(dtype))
    counts = build(reductions.reduce, passed, axes=(1,), reducer="sum")
    return build.reshape(counts, (batch, sample_size))


def _idle_dropout(has_flags: bool, build: Builder, x: Node, *, ratio: float = 0.5) -> list[Node]:
    one = build.scalar(1, dtypes.BOOL if has_flags else x.dtype)
    return [x, build(movement.broadcast, one, shape=x.shape)]


converts("Dropout")(partial(_idle_dropout, False))
converts("Dropout", since=10)(partial(_idle_dropout, True))


@converts("Dropout", since=12)
def _dropout(
    build: Builder,
    x: Node,
    ratio: Node | None = None,
    training: Node | None = None,
    *,
    seed: int | None = None,
) -> list[Node]:
    is_training = training and build.folded(training := build.reshape(training, ()))
    if training is None or (is_training is not None and not is_training):
        return _idle_dropout(True, build, x)
    ratio = cast(build, build.reshape(ratio, ()), x.dtype) if ratio else build.scalar(0.5, x.dtype)
    chance = build(subtract, 1, build(elementwise.where, training, ratio, 0))
    is_kept = _happens(build, chance, x.shape, seed)
    return [build(elementwise.where, is_kept, build(elementwise.divide, x, chance), 0), is_kept]
