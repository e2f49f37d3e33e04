"""Tensors that are computed inside the loops of one reader, and kept for the others.

    for k in range(n): x[k] = ...                  for k in range(n):
    for k in range(n): top = max(top, x[k])   ->       x[k] = ...
    for k in range(n): y[k] = x[k] - top               top = max(top, x[k])
                                                   for k in range(n): y[k] = x[k] - top

That saves a pass over the tensor. We call that reader its host. The host must visit every element,
so it covers whatever the others read, and the tensor is stored where the host is.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tilewright.loops import index
from tilewright.loops.expr import Expr, Load, Var
from tilewright.loops.rewrite import loads_in, substitute
from tilewright.loops.stmt import LoopKind
from tilewright.schedule.regions import Access
from tilewright.schedule.stage import Stage
from tilewright.tensors.tensor import Axis


def unmet_demand(stage: Stage, host: Stage, formula: Expr) -> str | None:
    """What `host`, which has this formula, lacks for leaving all of `stage` to later readers."""
    loads = loads_in(formula)
    if stage.op.others or host.op.others:
        return "one result, and to read a stage with one"
    if [load.buffer for load in loads] != [stage.op.tensor] or not _visits_all(host, loads[0]):
        return "to read each element once, and nothing else"
    if LoopKind.PARALLEL in host.kinds.values():
        return "to have no parallel loop"
    places: dict[Var, Expr] = dict(zip(stage.op.axis, loads[0].operands, strict=True))
    # A reduction's tests skip terms, and vouch for no element.
    vouched = set() if stage.op.reducer else {substitute(test, places) for test in stage.needs}
    return None if vouched.issuperset(host.needs) else f"to skip no more than {stage.name} does"


def with_hosts_first(
    formulas: Mapping[Stage, Expr], kept: Mapping[Stage, Stage]
) -> dict[Stage, Expr]:
    """Puts each host before the other readers. `kept` gives the stage that each one hosts."""
    order = list(formulas)
    for host, stage in kept.items():
        order.remove(host)
        order.insert(order.index(stage) + 1, host)
    return {stage: formulas[stage] for stage in order}


def visits_for(accesses: Iterable[Access], host: Stage, formula: Expr) -> list[Access]:
    """The elements of `host` whose computation provides for these reads of the kept tensor."""
    (own,) = loads_in(formula)

    def visit(access: Access) -> Access:
        places = dict(zip(own.operands, access.load.operands, strict=True))
        position = tuple(places.get(axis, index.of(0)) for axis in host.op.axis)
        return replace(access, load=Load(host.op.tensor, position))

    return list(map(visit, accesses))


def _visits_all(host: Stage, load: Load) -> bool:
    """Whether the indices are the host's axes in some order, each over a whole dimension."""
    axes: dict[Expr, Axis] = {
        axis: axis for axis in (*host.op.axis, *host.op.reduce_axis) if axis.size != 1
    }
    for position, size in zip(load.operands, load.buffer.shape, strict=True):
        if size != 1:
            axis = axes.pop(position, None)
            if axis is None or axis.start != 0 or axis.size != size:
                return False
    return not axes
