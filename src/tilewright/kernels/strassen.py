"""Ways to multiply matrices that are cut into blocks, as data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.loops.arithmetic import choose
from tilewright.loops.expr import Expr

# For each of some sums, the coefficient of each term: 1, 0 or -1.
Sums = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Scheme:
    """The left factor and the result have `down` by `across` blocks, and the right factor `across`
    by `across`. Blocks are numbered row by row."""

    down: int
    across: int
    left: Sums  # for each product, which blocks make up this factor
    right: Sums
    results: Sums  # for each block of the result, which products make it up

    @property
    def products(self) -> int:
        return len(self.left)

    def left_factor(self, product: Expr, block: Callable[[int, int], Expr]) -> Expr:
        blocks = [block(i, j) for i in range(self.down) for j in range(self.across)]
        return choose(product, [_signed_sum(signs, blocks) for signs in self.left])

    def right_factor(self, product: Expr, block: Callable[[int, int], Expr]) -> Expr:
        blocks = [block(i, j) for i in range(self.across) for j in range(self.across)]
        return choose(product, [_signed_sum(signs, blocks) for signs in self.right])

    def result(self, down: Expr, across: Expr, product: Callable[[int], Expr]) -> Expr:
        products = [product(number) for number in range(self.products)]
        blocks = [_signed_sum(signs, products) for signs in self.results]
        return choose(down * self.across + across, blocks)


WHOLE = Scheme(1, 1, ((1,),), ((1,),), ((1,),))
# Seven products in place of eight. Winograd's variant has fewer additions, but a larger error.
STRASSEN = Scheme(
    2, 2,
    left=(
        (0, 0, 1, 1), (1, 0, 0, 0), (0, 0, 0, 1), (1, 1, 0, 0),
        (1, 0, 0, 1), (-1, 0, 1, 0), (0, 1, 0, -1),
    ),
    right=(
        (1, 0, 0, 0), (0, 1, 0, -1), (-1, 0, 1, 0), (0, 0, 0, 1),
        (1, 0, 0, 1), (1, 1, 0, 0), (0, 0, 1, 1),
    ),
    results=(
        (0, 0, 1, -1, 1, 0, 1), (0, 1, 0, 1, 0, 0, 0),
        (1, 0, 1, 0, 0, 0, 0), (-1, 1, 0, 0, 1, 1, 0),
    ),
)  # fmt: skip
# Saves nothing, but reads only four of Strassen's seven sums of weights. That suits a few rows,
# which wait for the memory.
FEW_ROWS = Scheme(
    1, 2,
    left=((1, 1), (1, 0), (0, 1), (1, 1)),
    right=STRASSEN.right[:4],
    results=((1, 0, 1, 0), (0, 1, 0, 1)),
)  # fmt: skip


def _signed_sum(signs: Sequence[int], values: Sequence[Expr]) -> Expr:
    terms = list(zip(signs, values, strict=True))
    total, *added = (value for sign, value in terms if sign > 0)
    total = sum(added, total)
    for value in (value for sign, value in terms if sign < 0):
        total = total - value
    return total
