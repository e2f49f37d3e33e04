"""Matmul and convolution, seen alike as a batch of matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.kernels.gpu.codes import decoded
from tilewright.kernels.tasks import Cut
from tilewright.kernels.tiles import RegisterTile
from tilewright.kernels.workload import Workload
from tilewright.loops import index
from tilewright.loops.expr import Expr, Shape, Size
from tilewright.operators import windows
from tilewright.operators.quantisation import coded_matmul
from tilewright.tensors.broadcasting import broadcast_indices
from tilewright.tensors.tensor import Tensor

# Each panel reads the left factor again. For so few, a copy in order costs more than it saves.
_MOST_COLUMNS_IN_PLACE = 48


@dataclass(frozen=True)
class Product:
    """out[*batch, row, column] = sum of left(*batch, row, k) * right(*right_batch, k, column).

    The factors and the depth are in the words of the workload's multiplier.
    """

    batch: Shape
    right_batch: Shape
    rows: Size
    depth: Size
    columns: Size
    left: Callable[..., Expr]
    right: Callable[..., Expr]
    has_rows_first: bool = False  # the result is out[row, *batch, column]

    @classmethod
    def of(cls, workload: Workload, *, copies_words: bool = False) -> Product:
        """With `copies_words`, a left factor that is slow to read is put together just once."""
        left, right, *_ = workload.operands
        groups = workload.attributes.get("groups", 1)
        is_copied = copies_words and _is_slow_to_read(workload, left, groups)
        left = workload.words(left, -1, groups)
        left = workload.copied(left) if is_copied else left
        if workload.operator is windows.convolution:
            return cls._of_convolution(workload, left, workload.words(right, 1))
        if workload.operator is coded_matmul:
            right = decoded(workload)
        right = workload.words(right, -2)
        *outer, columns = workload.anchor.shape
        depth = left.shape[-1]
        if index.product(right.shape[:-2]) == 1:
            # With one right-hand matrix, the batch is just more rows.
            return cls(
                (),
                (),
                index.product(outer),
                depth,
                columns,
                lambda row, k: left[(*index.unravel(row, left.shape[:-1]), k)],
                lambda k, n: right[(*[0] * (right.ndim - 2), k, n)],
            )
        return cls(
            tuple(outer[:-1]),
            right.shape[:-2],
            outer[-1],
            depth,
            columns,
            lambda *i: left[(*broadcast_indices(left.shape[:-2], i[:-2]), *i[-2:])],
            right,
        )

    def sizes(self, workload: Workload) -> tuple[int, int, int]:
        """The typical rows, depth and columns."""
        typical = workload.typical
        return typical(self.rows), typical(self.depth), typical(self.columns)

    def cycles(self, workload: Workload) -> int:
        """On a core with two multiply-add units."""
        matrices = workload.typical(index.product(self.batch))
        return matrices * math.prod(self.sizes(workload)) // (2 * workload.lanes)

    def cut(
        self, workload: Workload, tile: RegisterTile, block_rows: int, *, is_free: bool = False
    ) -> Cut:
        rows, _, columns = self.sizes(workload)
        across = workload.typical(index.product(self.batch)) * -(-columns // tile.columns)
        tiles, block_tiles = (-(-count // tile.rows) for count in (rows, block_rows))
        return Cut.of(tiles, block_tiles, across, self.cycles(workload), is_free=is_free)

    @classmethod
    def _of_convolution(cls, workload: Workload, data: Tensor, weight: Tensor) -> Product:
        """Rows are pixels, the depth runs over taps and then channels, and the batch is groups."""
        window, groups = workload.attributes["window"], workload.attributes["groups"]
        *pixels, channels = workload.anchor.shape
        inputs, outputs = weight.shape[1], index.plain(channels // groups)
        fill = workload.multiplier.repeated(workload.attributes.get("fill", 0))
        padded, batch = window.padded(data, fill), (groups,) * (groups > 1)

        def pixel(*i: Expr) -> Expr:
            group, row, k = (index.of(0), *i)[-3:]
            image, *position = index.unravel(row, tuple(pixels))
            *taps, channel = index.unravel(k, (*window.shape, inputs))
            return padded.op.at((image, *window.source(position, taps), group * inputs + channel))

        def factor(*i: Expr) -> Expr:
            group, k, column = (index.of(0), *i)[-3:]
            *taps, channel = index.unravel(k, (*window.shape, inputs))
            return weight[(group * outputs + column, channel, *taps)]

        depth = index.product([math.prod(window.shape), inputs])
        return cls(batch, batch, index.product(pixels), depth, outputs, pixel, factor, True)


def _is_slow_to_read(workload: Workload, left: Tensor, groups: int) -> bool:
    is_reread = workload.typical(workload.anchor.shape[-1]) > _MOST_COLUMNS_IN_PLACE
    is_scattered = is_reread and not workload.is_in_order(left)
    return is_scattered or not workload.has_whole_words(left, groups)
