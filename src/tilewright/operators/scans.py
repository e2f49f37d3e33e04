"""Operators whose elements depend on those before them."""

from tilewright.loops.builder import Code
from tilewright.loops.stmt import LoopKind
from tilewright.operators.routine import Filled, routine
from tilewright.tensors.tensor import Tensor


@routine
def true_positions(code: Code, flags: Tensor) -> Filled:
    """For a vector: how many elements are true, then their positions, then zeros."""
    (length,) = flags.shape
    result = Filled((length + 1,), "int64")
    with code.loop(length + 1, LoopKind.VECTOR) as i:
        code.store(result[i], 0)
    count = code.variable(0, "count")
    with code.loop(length) as i, code.when(flags[i]):
        code.store(count, count + 1)
        code.store(result[count], i)
    code.store(result[0], count)
    return result
