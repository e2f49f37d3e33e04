"""A whole back end, outside the package: a made-up device that multiplies 4 by 4 matrices."""

import numpy as np

from tilewright import te, tir
from tilewright.backend import Backend, Error, Run, called, map_children

SIDE = 4
products = []  # one entry for each that the device has done


def _instruction():
    left, right = te.placeholder((SIDE, SIDE)), te.placeholder((SIDE, SIDE))
    k = te.reduce_axis((0, SIDE))
    total = te.compute((SIDE, SIDE), lambda i, j: te.sum(left[i, k] * right[k, j], k))

    def code(ins, outs):
        return [
            tir.call_extern("void", "abacus", outs[0], *ins, False),
            None,
            tir.call_extern("void", "abacus", outs[0], *ins, True),
        ]

    return te.decl_tensor_intrin(total.op, code, "abacus")


def _in_blocks(matrix):
    """Filled up with zeros. For a weight, this stage runs when compiling."""
    rows, columns = matrix.shape

    def element(block_row, block_column, i, j):
        row, column = block_row * SIDE + i, block_column * SIDE + j
        return te.if_then_else(te.all(row < rows, column < columns), matrix[row, column], 0)

    counts = [(size + SIDE - 1) // SIDE for size in matrix.shape]
    return te.compute((*counts, SIDE, SIDE), element, "blocks")


class Abacus(Backend):
    def check_target(self, options):
        if options.get("model", "wooden") != "wooden":
            raise Error("Every abacus is wooden.")

    def implement(self, layer):
        if layer.operator != "matmul" or any(x.ndim != 2 for x in layer.inputs):
            return None
        if layer.result.dtype != "float32" or layer.inputs[1] not in layer.constants:
            return None
        left, right = map(_in_blocks, layer.inputs)
        block, k = te.reduce_axis((0, right.shape[0])), te.reduce_axis((0, SIDE))
        sums = te.compute(
            (left.shape[0], right.shape[1], SIDE, SIDE),
            lambda row, column, i, j: te.sum(
                left[row, block, i, k] * right[block, column, k, j], [block, k]
            ),
        )
        result = te.compute(
            layer.result.shape, lambda i, j: sums[i // SIDE, j // SIDE, i % SIDE, j % SIDE]
        )
        schedule = te.create_schedule(result)
        row, column, i, j = sums.op.axis
        schedule[sums].reorder(row, column, block, i, j, k)
        schedule[sums].tensorize(i, _instruction())
        return schedule

    def lower(self, body):
        match called(body):
            case "abacus", (*starts, adds):
                return self.call(adds, *(Run(start, SIDE * SIDE) for start in starts))
        return map_children(body, self.lower)

    def run(self, adds, *blocks):
        total, left, right = (np.reshape(block, (SIDE, SIDE)) for block in blocks)
        total[...] = left @ right + (total if adds else 0)
        products.append(1)
