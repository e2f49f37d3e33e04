"""Products in which each row chooses its own matrix, so that no two rows can share a tile."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.kernels.tasks import share
from tilewright.kernels.tiles import pack_panels
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import index
from tilewright.loops.expr import Expr, Size
from tilewright.operators.experts import group_from
from tilewright.schedule.schedule import Schedule
from tilewright.tensors.tensor import Reduction, Tensor, compute, reduce, reduce_axis

_VECTORS = 4


@dataclass(frozen=True)
class GroupedMatmul(Template):
    """For constant weights. Packing others in each run would touch the matrices of every group."""

    def schedule(self, workload: Workload) -> Schedule:
        left, weights, groups = workload.operands
        (count, depth, columns), width = weights.shape, _VECTORS * workload.lanes
        panels = workload.prepared(pack_panels((count,), (depth,), columns, width, weights))
        chosen, k = chosen_groups(workload, groups, count), reduce_axis(depth)

        def element(row: Expr, column: Expr) -> Reduction:
            weight = panels[chosen[row], column // width, k, column % width]
            return reduce("sum", left[index.unravel(row, groups.shape)[0], k] * weight, k)

        sums = compute((*chosen.shape, columns), element, "sums")
        output = workload.output(sums.shape, sums)
        schedule = workload.schedule(output)
        stage = schedule[output]
        row, column = output.op.axis
        panel, column = stage.split(column, width)
        stage.reorder(panel, row)
        task = share(stage, panel, row)
        stage.vectorize(column)
        schedule[sums].compute_at(stage, task)
        schedule[sums].reorder(k, sums.op.axis[-1])
        schedule[sums].vectorize(sums.op.axis[-1])
        return schedule


def chosen_groups(workload: Workload, groups: Tensor, count: Size) -> Tensor:
    """As one list, which is checked before the products begin."""

    def element(row: Expr) -> Expr:
        return group_from(groups[index.unravel(row, groups.shape)], count)

    return workload.prepared(compute((index.product(groups.shape),), element, "chosen"))
