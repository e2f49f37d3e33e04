"""Hides the latency of global memory, by reading each tile while the one before is in use.

                                ahead[i] = x[0, i]
for k in range(n):              for k in range(n):
    tile[i] = x[k, i]     ->        tile[i] = ahead[i]
    use(tile)                       if k + 1 < n: ahead[i] = x[k + 1, i]
                                    use(tile)
"""

from dataclasses import replace

from tilewright.loops import index
from tilewright.loops.expr import Buffer, Load, Var
from tilewright.loops.stmt import (
    Allocate,
    For,
    LoopKind,
    Stmt,
    Store,
    block,
    branch,
    buffers_in,
    buffers_written,
    children,
    instantiate,
    map_children,
    parts_of,
    statements_in,
)


def fetch_ahead(statement: Stmt) -> Stmt:
    loop = map_children(statement, fetch_ahead)
    if not isinstance(loop, For) or loop.kind is not LoopKind.SERIAL:
        return loop
    allocations, body = [], loop.body
    while isinstance(body, Allocate):
        allocations.append(body)
        body = body.body
    wanted = {allocation.buffer for allocation in allocations if allocation.is_fetched_ahead}
    if not wanted:
        return loop
    changing, parts = buffers_written(body), parts_of(body)
    copies = [part for part in parts if _is_copy(part, wanted, changing)]
    # A reduction's first values are not the whole of its stage.
    rewritten = buffers_written(block(part for part in parts if part not in copies))
    copies = [copy for copy in copies if not buffers_written(copy) & rewritten]
    registers: dict[Store, Load] = {}
    for copy in copies:
        _assign_registers(copy, (), registers)
    reads = For(loop.variable, loop.kind, _with_stores(block(copies), registers, is_read=True))
    following = loop.variable + 1
    body = block(
        [
            _with_stores(block(copies), registers, is_read=False),
            branch(following < loop.extent, instantiate(reads, following)),
            *(part for part in parts if part not in copies),
        ]
    )
    for allocation in reversed(allocations):
        body = replace(allocation, body=body)
    first = branch(index.less(0, loop.extent), instantiate(reads, 0))
    result = block([first, replace(loop, body=body)])
    for register in registers.values():
        result = Allocate(register.buffer, result)
    return result


def _is_copy(statement: Stmt, wanted: set[Buffer], changing: set[Buffer]) -> bool:
    """Whether it fills a wanted buffer, in unrolled loops, from memory that stays as it is."""
    written = buffers_written(statement)
    if not written & wanted or buffers_in(statement) & changing != written or len(written) > 1:
        return False
    inside = list(statements_in(statement))
    loops = [loop for loop in inside if isinstance(loop, For)]
    return all(
        loop.kind is not LoopKind.SERIAL and isinstance(loop.extent, int) for loop in loops
    ) and not any(written & s.value.buffers for s in inside if isinstance(s, Store))


def _assign_registers(statement: Stmt, loops: tuple[Var, ...], found: dict[Store, Load]) -> None:
    if isinstance(statement, Store):
        shape = tuple(int(variable.high) + 1 for variable in loops)
        buffer = Buffer("ahead", (index.product(shape),), statement.element.dtype)
        found[statement] = Load(buffer, (index.ravel(loops, shape),))
    loops += (statement.variable,) if isinstance(statement, For) else ()
    for child in children(statement):
        _assign_registers(child, loops, found)


def _with_stores(statement: Stmt, registers: dict[Store, Load], is_read: bool) -> Stmt:
    if isinstance(statement, Store):
        register = registers[statement]
        return Store(register, statement.value) if is_read else Store(statement.element, register)
    return map_children(statement, lambda child: _with_stores(child, registers, is_read))
