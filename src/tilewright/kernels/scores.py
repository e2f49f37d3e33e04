"""What the attention templates share: masks, the softmax's terms, and heads that share keys."""

from collections.abc import Sequence
from itertools import dropwhile

from tilewright.kernels.workload import Workload
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import real_function, select
from tilewright.loops.expr import Expr, Load, Shape, Size, Var
from tilewright.loops.rewrite import load_rewriter
from tilewright.operators import elementwise
from tilewright.operators.attention import Adjustment, adjusted, keep_if_less
from tilewright.operators.movement import inverse_order
from tilewright.operators.operator import broadcast_load
from tilewright.tensors.tensor import inline, placeholder

# Steps that add to a score or replace it, so that what they do shows on a score of zero.
_MASKING = (elementwise.add, elementwise.where, keep_if_less)


def scores_shape(workload: Workload) -> Shape:
    """The batch axes, then the key and the query."""
    order = inverse_order(workload.attributes["order"])
    *batch, count, _ = (workload.anchor.shape[axis] for axis in order)
    return *batch, workload.operands[1].shape[-2], count


def masking_steps(workload: Workload) -> list[Adjustment]:
    """The last steps on the scores, if they are masks and no step before them can be one."""
    steps, extras = workload.attributes["steps"], workload.operands[3:]

    def is_uniform(step: Adjustment) -> bool:
        shapes = (extras[number].shape for number in step.operands if number is not None)
        return step.operator not in _MASKING and all(set(shape) <= {1} for shape in shapes)

    rest = list(dropwhile(is_uniform, steps))
    return rest if all(step.operator in _MASKING for step in rest) else []


def logit_of(
    workload: Workload,
    score: Expr,
    place: Sequence[Size],
    lane: Expr,
    exists: Expr,
    steps: Sequence[Adjustment] | None = None,
) -> Expr:
    """A score after its scales and masks. Only the lanes where it `exists` read those."""
    plain = placeholder(scores_shape(workload), score.dtype)
    steps = workload.attributes["steps"] if steps is None else steps
    results = adjusted(plain, workload.operands[3:], steps)

    def locate(load: Load) -> Expr:
        if load.buffer is plain:
            return score
        nothing = arithmetic.constant(0, load.dtype)
        return select(exists, load, nothing) if lane in load.variables else load

    return load_rewriter(locate)(inline(results[-1][tuple(place)], results[1:].__contains__))


def sharing_heads(workload: Workload, most: int) -> int:
    """How many neighbours along the last batch axis read the same keys and values."""
    *batch, _, _ = scores_shape(workload)
    if not batch or not isinstance(heads := batch[-1], int):
        return 1

    def share(members: int) -> bool:
        member = Var("member", members)
        head = Var("group", heads // members) * members + member
        outer = [*(Var("batch", size) for size in batch[:-1]), head]
        loads = (
            broadcast_load(x, (*outer, *(Var("place", size) for size in x.shape[-2:])))
            for x in workload.operands[1:3]
        )
        return all(member not in workload.expanded(load).variables for load in loads)

    return next((n for n in range(min(heads, most), 1, -1) if heads % n == 0 and share(n)), 1)


def sink_of(workload: Workload, outer: Sequence[Expr], query: Expr) -> Expr | None:
    """The score of a query's sink. A query beyond the end is read as the last one."""
    if not workload.attributes.get("has_sink"):
        return None
    sinks = workload.operands[-1]
    return broadcast_load(sinks, (*outer, 0, index.minimum(query, sinks.shape[-1] - 1)))


def relative_logit(logit: Expr, peak: Expr, sink: Expr | None) -> Expr:
    """Measured from the greatest score, so that its power cannot overflow."""
    return logit - (peak if sink is None else arithmetic.maximum(peak, sink))


def relative_power(logit: Expr, peak: Expr, sink: Expr | None) -> Expr:
    return real_function("exp", relative_logit(logit, peak, sink))


def normaliser(total: Expr, peak: Expr, sink: Expr | None) -> Expr:
    """What turns a query's powers, which sum to `total`, into weights."""
    if sink is not None:
        total = total + relative_power(sink, peak, sink)
    return 1 / arithmetic.maximum(total, 1)  # the greatest power is 1, so only an empty sum is less


def weighted_mean(workload: Workload, mixture: Expr, factor: Expr) -> Expr:
    """`factor` is the normaliser, which is NaN for a query that sees no key."""
    value = mixture * factor
    is_void = (value != value) & (factor != factor)
    return select(is_void & workload.attributes["zeroes_nan"], 0, value)
