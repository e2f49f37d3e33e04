"""Attention, which is softmax(adjusted(Q K')) V, with its masks and its cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.dtypes import HALVES, INDEX
from tilewright.loops import arithmetic
from tilewright.loops.expr import Expr, Size
from tilewright.operators import elementwise, reductions
from tilewright.operators.movement import concatenate, transpose
from tilewright.operators.operator import Kind, Operator, operator, replace_at, require_same_type
from tilewright.tensors.tensor import Tensor, compute


@dataclass(frozen=True)
class Adjustment:
    """One elementwise step on the scores, such as a scale or a mask."""

    operator: Operator
    operands: tuple[int | None, ...]  # numbers among the extra inputs; None is the scores so far
    attributes: tuple[tuple[str, Any], ...] = ()


def adjusted(scores: Tensor, extras: Sequence[Tensor], steps: Sequence[Adjustment]) -> list[Tensor]:
    """The scores before the steps, and after each."""
    results = [scores]
    for step in steps:
        operands = (results[-1] if number is None else extras[number] for number in step.operands)
        results.append(step.operator.formula(*operands, **dict(step.attributes)))
    return results


def last_two_swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _flipped(x: Tensor) -> Tensor:
    return transpose.formula(x, order=last_two_swapped(x.ndim))


@operator(Kind.ANCHOR)
def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *extras: Tensor,
    scale: float,
    steps: tuple[Adjustment, ...],
    zeroes_nan: bool,
    order: tuple[int, ...],
    has_sink: bool = False,
) -> Tensor:
    """The first three are [..., position, feature], and the `extras` are [..., key, query].

    Keys and values may be float16 beside queries of float32.
    With `zeroes_nan`, a query whose weights are NaN, as when every key is masked, gives zeros.
    The result's axes are permuted by `order`, which leaves the last one in place.
    With `has_sink`, the last extra is the score of one more key, whose value is zero.
    """
    keys, values = (
        elementwise.cast.formula(x, dtype="float32") if x.dtype in HALVES else x
        for x in (keys, values)
    )

    def scaled(*i: Expr) -> Expr:
        return queries[i] * scale

    scores = reductions.matmul.formula(keys, _flipped(compute(queries.shape, scaled)))
    logits = _flipped(adjusted(scores, extras, steps)[-1])
    if has_sink:
        every = concatenate.formula(logits, _flipped(extras[-1]), axis=logits.ndim - 1)
        weights = compute(logits.shape, reductions.softmax.formula(every))
    else:
        weights = reductions.softmax.formula(logits)
    if zeroes_nan:
        zero = compute((), lambda: arithmetic.constant(0, weights.dtype))
        weights = elementwise.where.formula(elementwise.is_nan.formula(weights), zero, weights)
    return transpose.formula(reductions.matmul.formula(weights, values), order=order)


def _keep_if_less(left: Expr, right: Expr, x: Expr, *, fill: float) -> Expr:
    """A comparison and a choice in one step, so that no mask as large as the scores is stored."""
    return arithmetic.select(left < right, x, fill)


def _in_range(x: Expr, *, size: Size) -> Expr:
    """`x`, which must be from 0 to below `size`, or the kernel fails."""
    return arithmetic.cast(arithmetic.checked(arithmetic.cast(x, INDEX), size), x.dtype)


keep_if_less = elementwise.lift("keep_if_less", _keep_if_less, same_type_from=2)
in_range = elementwise.lift("in_range", _in_range)


@operator(Kind.SELECTION)
def update_cache(
    past: Tensor, new: Tensor, starts: Tensor, stops: Tensor, *, length: Size
) -> Tensor:
    """Each sequence's past rows up to its start, then its new ones up to its stop, then zeros.

    The axes are batch, head, row and feature. A negative start drops the first new rows.
    """
    require_same_type(past, new)

    def element(batch: Expr, head: Expr, row: Expr, feature: Expr) -> Expr:
        start, stop = (arithmetic.cast(bounds[batch], INDEX) for bounds in (starts, stops))
        is_old = (row < start) & (row < past.shape[2])
        is_new = (start <= row) & (row < stop) & (row - start < new.shape[2])
        fresh = arithmetic.select(is_new, new[batch, head, row - start, feature], 0)
        return arithmetic.select(is_old, past[batch, head, row, feature], fresh)

    return compute(replace_at(past.shape, 2, length), element, "cache")
