"""Finds each scan's cell: the stages that run once in each of its steps, for one row."""

from collections.abc import Mapping, Sequence

from tilewright.loops.expr import Buffer, Expr
from tilewright.loops.rewrite import loads_in
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Scan, Tensor


def cells_of(
    formulas: Mapping[Stage, Expr], arguments: Sequence[Tensor]
) -> dict[Stage, list[Stage]]:
    """For each scan, those of its cell's stages that are not computed inside another."""
    return {
        stage: _cell(stage, stage.op, formulas, arguments)
        for stage in formulas
        if isinstance(stage.op, Scan)
    }


def _cell(
    owner: Stage, scan: Scan, formulas: Mapping[Stage, Expr], arguments: Sequence[Tensor]
) -> list[Stage]:
    changing: set[Buffer] = set(scan.states)
    cell = []
    for stage, formula in formulas.items():
        is_update = any(tensor in scan.updates for tensor in stage.op.outputs)
        if stage is not owner and (is_update or formula.buffers & changing):
            changing.update(stage.op.outputs)
            cell.append(stage)
    needed: set[Buffer] = set(scan.updates)
    for stage in reversed(cell):
        if needed.isdisjoint(stage.op.outputs):
            stage.refuse(f"The scan {scan.name}", "it reads a part of that. Read the scan's result")
        needed |= formulas[stage].buffers
    for tensor in (tensor for tensor in arguments if tensor in changing or tensor in scan.inits):
        owner.refuse(f"The argument {tensor.name}", "it is a part of the scan. Pass the result")
    roots = [stage for stage in cell if stage.attachment is None]
    # A copy of a state, as from cache_read, is wanted for earlier rows than the step's own.
    rows: dict[Buffer, Stage] = {tensor: stage for stage in roots for tensor in stage.op.outputs}
    for reader in cell:
        for load in loads_in(formulas[reader]):
            if load.buffer in rows and load.operands[0] is not reader.op.axis[0]:
                rows[load.buffer].refuse(
                    f"The scan {scan.name}",
                    f"{reader.name} reads another step's row. Use compute_at",
                )
    return roots
