"""Weights that stay in a GPU's memory as codes of 4 or 8 bits, which kernels decode as they read.

They lie in narrow panels. Where a warp's threads take the columns of a panel and a few words of
each, it reads one stretch of memory, and even a single row gives a block for each panel.
"""

from tilewright.hardware.instructions import WORD
from tilewright.kernels.coded_matmul import coded_panels
from tilewright.kernels.workload import Workload
from tilewright.loops import index
from tilewright.loops.arithmetic import bitwise, cast, select
from tilewright.loops.expr import Expr, Size
from tilewright.loops.words import WORD_BITS
from tilewright.operators.experts import group_from, grouped_coded_matmul
from tilewright.operators.quantisation import coded_matmul
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce, reduce_axis

PANEL = 8  # columns, whose words fill a sector of 32 bytes
# Up to here, reading the codes again for each row costs less than a tile that is mostly padding.
MOST_FEW_ROWS = 8


def is_coded(workload: Workload) -> bool:
    return workload.operator in (coded_matmul, grouped_coded_matmul)


def decoded(workload: Workload) -> Tensor:
    """The right factor of a tiled product."""
    words, zeros, scales = workload.once(coded_panels, PANEL)
    block, bits = workload.attributes["block"], workload.attributes["bits"]
    parts = WORD_BITS // bits

    def weight(k: Expr, column: Expr) -> Expr:
        panel, number, at, lane = column // PANEL, k // block, k % block, column % PANEL
        code = _code(words[panel, number, at // parts, lane], at % parts, bits)
        return (code - zeros[panel, number, lane]) * scales[panel, number, lane]

    return workload.inlined(compute(workload.operands[1].shape, weight, "decoded"))


def sums_by_words(workload: Workload) -> Tensor:
    """The product as [row, column], with one term for each word of codes."""
    left, codes, _, _, *groups = workload.operands
    words, zeros, scales = workload.once(coded_panels, PANEL)
    block, bits = workload.attributes["block"], workload.attributes["bits"]
    (*outer, columns), parts = workload.anchor.shape, WORD_BITS // bits

    def element(row: Expr, column: Expr) -> Reduction:
        place = index.unravel(row, tuple(outer))
        number, position = map(reduce_axis, words.shape[-3:-1])
        matrix = (group_from(table[place], codes.shape[0]) for table in groups)
        panel, lane = (*matrix, column // PANEL, number), column % PANEL

        def term(part: int) -> Expr:
            at = position * parts + part
            k = number * block + at
            # The choices of a row, which follow its own axes in the result, share its factors.
            factor = left[(*place[: left.ndim - 1], k)]
            steps = _code(words[(*panel, position, lane)], part, bits) - zeros[(*panel, lane)]
            return select((at < block) & (k < left.shape[-1]), factor, 0) * steps

        first, *others = map(term, range(parts))
        return reduce("sum", sum(others, first) * scales[(*panel, lane)], [number, position])

    return compute((index.product(outer), columns), element, "sums")


def _code(word: Expr, part: Size, bits: int) -> Expr:
    shifted = bitwise("shift_right", word, cast(index.of(part * bits), WORD))
    return cast(bitwise("bit_and", shifted, 2**bits - 1), "float32")
