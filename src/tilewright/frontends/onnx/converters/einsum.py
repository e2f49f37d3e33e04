"""Einsum, as a chain of matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.registry import converts
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators import elementwise, reductions, strided

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
# What an open size counts as when the order of the products is chosen.
_GUESSED_SIZE = 64


class _Operand(NamedTuple):
    node: Node
    labels: Sequence[str]  # one for each axis, and no two alike

    @property
    def sizes(self) -> dict[str, Size]:
        return dict(zip(self.labels, self.node.shape, strict=True))


@converts("Einsum", since=12)
def _einsum(build: Builder, *inputs: Node, equation: str) -> Node:
    terms, output = _parse(equation, [x.rank for x in inputs])
    sizes: dict[str, Size] = {}
    for x, term in zip(inputs, terms, strict=True):
        for label, size in zip(term, x.shape, strict=True):
            if sizes.get(label, 1) == 1 or (isinstance(size, int) and size != 1):
                sizes[label] = size
    operands = [_distinct(build, x, term, sizes) for x, term in zip(inputs, terms, strict=True)]

    def needed(*without: int) -> set[str]:
        others = (x for number, x in enumerate(operands) if number not in without)
        return {*output, *(label for x in others for label in x.labels)}

    def result_size(pair: tuple[int, int]) -> int:
        kept = needed(*pair) & {label for number in pair for label in operands[number].labels}
        return prod(s if isinstance(s, int) else _GUESSED_SIZE for s in map(sizes.get, kept))

    operands = [_summed(build, x, needed(number)) for number, x in enumerate(operands)]
    while len(operands) > 1:
        first, second = min(combinations(range(len(operands)), 2), key=result_size)
        kept = needed(first, second)
        operands[first] = _product(build, operands[first], operands.pop(second), kept)
    return _grouped(build, operands[0], [[label] for label in output])


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of the inputs and of the output. An ellipsis has digits, counted from its end."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks):
        raise Error(f"the equation {equation!r} is for {len(texts)} inputs, not {len(ranks)}")

    def labels(text: str, hidden: int) -> list[str]:
        if not (match := _TERM.fullmatch(text)):
            raise Error(f"{text!r} must be letters, with at most one ellipsis")
        return [*match[1], *map(str, reversed(range(hidden if match[2] else 0))), *match[3]]

    terms = [labels(t, rank - len(labels(t, 0))) for t, rank in zip(texts, ranks, strict=True)]
    for text, term, rank in zip(texts, terms, ranks, strict=True):
        if len(term) != rank:
            raise Error(f"{text!r} does not fit an input with {rank} axes")
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(c for c in counts if c.isalpha() and counts[c] == 1))
    output = labels(right, sum(map(str.isdigit, counts)))
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise Error(f"each letter of the output {right!r} must be there once, and in an input")
    return terms, output


def _distinct(build: Builder, x: Node, term: Sequence[str], sizes: dict[str, Size]) -> _Operand:
    """Drops the axes of size 1, which broadcast, and takes the diagonal of repeated labels."""
    labels = [label for label, size in zip(term, x.shape, strict=True) if size != 1]
    x = build.reshape(x, (size for size in x.shape if size != 1))
    x = build.assume_shape(x, [sizes[label] for label in labels])
    distinct = list(dict.fromkeys(labels))
    if distinct != labels:
        x = build(strided.diagonal, x, sources=tuple(map(distinct.index, labels)))
    return _Operand(x, distinct)


def _summed(build: Builder, x: _Operand, kept: Collection[str]) -> _Operand:
    axes = tuple(axis for axis, label in enumerate(x.labels) if label not in kept)
    if not axes:
        return x
    labels = [label for label in x.labels if label in kept]
    total = build(reductions.reduce, x.node, axes=axes, reducer="sum")
    return _Operand(build.reshape(total, (x.sizes[label] for label in labels)), labels)


def _grouped(build: Builder, x: _Operand, groups: Iterable[Sequence[str]]) -> Node:
    """One axis for each group of labels. A label that `x` lacks has size 1."""
    own = [[label for label in group if label in x.labels] for group in groups]
    moved = build.transpose(x.node, (x.labels.index(label) for group in own for label in group))
    return build.reshape(moved, (index.product(x.sizes[label] for label in group) for group in own))


def _product(build: Builder, left: _Operand, right: _Operand, kept: Collection[str]) -> _Operand:
    if left.node.is_constant:  # the right-hand matrix is packed, at compile time if it can be
        left, right = right, left
    shared = [label for label in left.labels if label in right.labels]
    batch, depth = [s for s in shared if s in kept], [s for s in shared if s not in kept]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (left, right))
    labels = [*batch, *rows, *columns]
    if not depth:
        factors = (_grouped(build, x, [[label] for label in labels]) for x in (left, right))
        return _Operand(build(elementwise.multiply, *factors), labels)
    outer = [[label] for label in batch]
    product = build(
        reductions.matmul,
        _grouped(build, left, [*outer, rows, depth]),
        _grouped(build, right, [*outer, depth, columns]),
    )
    sizes = left.sizes | right.sizes
    return _Operand(build.reshape(product, (sizes[label] for label in labels)), labels)
