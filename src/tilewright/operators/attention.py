"""Attention: softmax(adjusted(Q K')) V."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.loops import arithmetic
from tilewright.loops.expr import Expr
from tilewright.operators import elementwise, reductions
from tilewright.operators.movement import transpose
from tilewright.operators.operator import Kind, Operator, operator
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
) -> Tensor:
    """The first three are [..., position, feature], and the `extras` are [..., key, query].

    With `zeroes_nan`, a query whose weights are NaN, as when every key is masked, gives zeros.
    The result's axes are permuted by `order`, which leaves the last one in place.
    """
    if queries.dtype == "bfloat16":
        keys, values = (elementwise.cast.formula(x, dtype="float32") for x in (keys, values))

    def scaled(*i: Expr) -> Expr:
        return queries[i] * scale

    scores = reductions.matmul.formula(keys, _flipped(compute(queries.shape, scaled)))
    weights = reductions.softmax.formula(_flipped(adjusted(scores, extras, steps)[-1]))
    if zeroes_nan:
        zero = compute((), lambda: arithmetic.constant(0, weights.dtype))
        weights = elementwise.where.formula(elementwise.is_nan.formula(weights), zero, weights)
    return transpose.formula(reductions.matmul.formula(weights, values), order=order)
