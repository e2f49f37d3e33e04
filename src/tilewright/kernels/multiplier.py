"""How a product's terms are formed: one at a time, or a word of narrow factors at once.

With a dot-product instruction, a template sees words wherever it would see float32 elements. So
the same tiles and panels serve every type.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright import dtypes
from tilewright.hardware.instructions import DotProduct
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Size
from tilewright.loops.words import WORD_BITS, bits_of, part_of, word_of
from tilewright.operators.operator import replace_at
from tilewright.schedule.instructions import dot_product
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Axis, Reduction, Tensor, compute, reduce, reduce_axis


@dataclass(frozen=True)
class Multiplier:
    total: str
    instruction: DotProduct | None = None

    @property
    def depth(self) -> int:
        return self.instruction.depth if self.instruction else 1

    @property
    def spare_registers(self) -> int:
        return self.instruction.spare_registers if self.instruction else 0

    def words(self, tensor: Tensor, axis: int, groups: int = 1) -> Tensor:
        """Along the axis. Each of its groups is filled up to whole words with zeros."""
        axis, instruction = axis % tensor.ndim, self.instruction
        assert instruction is not None
        size = index.plain(tensor.shape[axis] // groups)
        count = index.ceil_divide(size, self.depth)

        def part(i: Sequence[Size], group: Expr, at: Expr) -> Expr:
            value = tensor[replace_at(i, axis, group * size + at)]
            if dtypes.is_float(value.dtype):
                value = arithmetic.cast(value, instruction.left)
            is_whole = index.divides(self.depth, size)
            return bits_of(value) if is_whole else arithmetic.select(at < size, bits_of(value), 0)

        def word(*i: Expr) -> Expr:
            group, number = index.unravel(i[axis], (groups, count))
            return word_of([part(i, group, number * self.depth + n) for n in range(self.depth)])

        shape = replace_at(tensor.shape, axis, index.product([groups, count]))
        return compute(shape, word, f"{tensor.name}.words")

    def repeated(self, value: int) -> int:
        """The word that has this integer in each of its parts."""
        if self.instruction is None:
            return value
        bits = WORD_BITS // self.depth
        return sum(value % 2**bits << bits * number for number in range(self.depth))

    def sum(self, left: Expr, right: Expr, axes: Sequence[Axis]) -> Reduction:
        """With an instruction, one more axis runs over the parts of the words."""
        if instruction := self.instruction:
            axes = [*axes, part := reduce_axis(self.depth, "part")]
            left, right = (
                part_of(left, part, instruction.left),
                part_of(right, part, instruction.right),
            )
        term = arithmetic.cast(left, self.total) * arithmetic.cast(right, self.total)
        return reduce("sum", term, axes)

    def tensorize(self, sums: Stage) -> None:
        if self.instruction:
            sums.tensorize(sums.op.reduce_axis[-1], dot_product(self.instruction))
