"""Fills the words of a convolution that has few channels, as an image has, from several rows.

Three channels leave a quarter of each word empty. With the rows of a 7x7 window stacked as 21
channels, its 147 bytes take 42 words in place of 49.
"""

from tilewright.kernels.workload import Workload
from tilewright.loops import index
from tilewright.loops.expr import Expr
from tilewright.operators.movement import transpose
from tilewright.operators.windows import Window
from tilewright.tensors.tensor import Tensor, compute

# The stacked copy is larger, so it must save some of the words.
_MOST_SHARE = 0.9


def gains_by_stacking(workload: Workload) -> bool:
    source, window = workload.operands[0], workload.attributes["window"]
    channels, depth = source.shape[-1], workload.multiplier.depth
    if len(window.shape) != 2 or workload.attributes["groups"] != 1:
        return False
    # Only planes can be stacked a vector at a time.
    planes = workload.inlined(transpose.formula(source, order=(0, 3, 1, 2)))
    if not isinstance(channels, int) or not workload.is_in_order(planes):
        return False
    rows = window.shape[0]
    return bool(-(-rows * channels // depth) <= _MOST_SHARE * rows * -(-channels // depth))


def stacked_rows(workload: Workload) -> tuple[Tensor, Tensor, Window]:
    """The data, weights and window of an equal convolution, one row high and without padding."""
    (source, weight), window = workload.operands, workload.attributes["window"]
    padded = workload.inlined(window.padded(source, workload.attributes.get("fill", 0)))
    (outputs, channels, *_), (rows, columns) = weight.shape, window.shape
    stack = index.product([rows, channels])

    def datum(image: Expr, y: Expr, x: Expr, stacked: Expr) -> Expr:
        row = y * window.strides[0] + stacked // channels * window.dilations[0]
        return padded[image, row, x, stacked % channels]

    def factor(output: Expr, stacked: Expr, _: Expr, column: Expr) -> Expr:
        return weight[output, stacked % channels, stacked // channels, column]

    shape = (*workload.anchor.shape[:2], padded.shape[2], stack)
    return (
        workload.inlined(compute(shape, datum, "stacked")),
        workload.inlined(compute((outputs, stack, 1, columns), factor, "stacked_weight")),
        Window((1, columns), (1, window.strides[1]), (1, window.dilations[1]), ((0, 0), (0, 0))),
    )
