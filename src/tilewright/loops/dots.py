"""Replaces a tensorized loop with a dot-product instruction.

for k in tensorized(4):
    for j in vectorized(16):
        sums[j] += int32(x[k]) * int32(w[j, k])

for j in vectorized(16):
    sums[j] = vpdpbusd(sums[j], word(x[0], ..., x[3]), word(w[j, 0], ..., w[j, 3]))
"""

from tilewright.errors import ScheduleError
from tilewright.hardware.instructions import DotProduct
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Call, Expr
from tilewright.loops.rewrite import substitute
from tilewright.loops.stmt import Block, For, If, Stmt, Store, map_children
from tilewright.loops.words import word_of


def as_dot_product(loop: For, instruction: DotProduct) -> Stmt:
    """A loop that is too short for it, as a split's tail may be, is left as it is."""
    k = loop.variable
    if index.of(loop.extent).high > instruction.depth:
        raise _misfit(instruction, f"it must have the extent {instruction.depth}. Split it")

    def visit(statement: Stmt) -> Stmt:
        match statement:
            case Store(total) if k not in total.variables:
                steps = [{k: number} for number in range(instruction.depth)]
                words = (
                    word_of([substitute(factor, step) for step in steps])
                    for factor in _narrow_factors(statement, instruction)
                )
                return Store(total, Call(instruction.name, (total, *words), total.dtype))
            case For() | Block():
                return map_children(statement, visit)
            case If(condition) if k not in condition.variables:
                return map_children(statement, visit)
        raise _misfit(instruction, "the loops inside it must hold just the one multiply-add")

    return visit(loop.body) if loop.extent == instruction.depth else loop


def _narrow_factors(store: Store, instruction: DotProduct) -> list[Expr]:
    value, types = store.value, [instruction.left, instruction.right]
    if isinstance(value, Call) and value.dtype == instruction.total:
        product = value if value.function == "fma" else value.operands[0]
        narrow = [factor.operands[0] for factor in product.operands[:2] if factor.operands]
        if [factor.dtype for factor in narrow] == types:
            left, right = (arithmetic.cast(factor, value.dtype) for factor in narrow)
            if value is arithmetic.multiply_add(left, right, store.element):
                return narrow
    reason = f"it must sum {' times '.join(types)}, both cast to {instruction.total}"
    raise _misfit(instruction, reason)


def _misfit(instruction: DotProduct, reason: str) -> ScheduleError:
    return ScheduleError(f"A loop does not fit the instruction {instruction.name}: {reason}.")
