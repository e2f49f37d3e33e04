"""Plans where intermediate tensors live: in slots of one arena, reused once a tensor is dead."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.loops.memory import aligned_bytes

# Each step reads some tensors, and writes all or part of one that needs a place, or None.
Steps = Sequence[tuple[Sequence[Node], Node | None]]

# Older free slots have left the caches, and searching them all would take quadratic time.
_MOST_CANDIDATES = 16


@dataclass(frozen=True)
class MemoryPlan:
    offsets: dict[Node, Size]
    size: Size


def assign_slots(steps: Steps) -> dict[Node, int]:
    last_use = {node: number for number, (reads, _) in enumerate(steps) for node in reads}
    slot_of: dict[Node, int] = {}
    tenants: list[dict[Size, None]] = []  # the byte sizes that each slot has to hold
    free: list[int] = []
    for number, (reads, result) in enumerate(steps):
        if result is not None and result not in slot_of:
            size = aligned_bytes(result.size, result.dtype)
            recent = free[: -_MOST_CANDIDATES - 1 : -1]
            fitting = (s for s in recent if any(_holds(other, size) for other in tenants[s]))
            slot = next(fitting, recent[0] if recent else len(tenants))
            if recent:
                del free[-1 - recent.index(slot)]
            else:
                tenants.append({})
            tenants[slot][size] = None
            slot_of[result] = slot
        free += [slot_of[n] for n in dict.fromkeys(reads) if n in slot_of and last_use[n] == number]
    return slot_of


def plan_memory(steps: Steps) -> MemoryPlan:
    slot_of = assign_slots(steps)
    sizes: dict[int, Size] = {}
    for slot, size in {(s, aligned_bytes(n.size, n.dtype)): None for n, s in slot_of.items()}:
        sizes[slot] = index.maximum(sizes.get(slot, 0), size)
    starts = [index.plain(start) for start in accumulate(sizes.values(), initial=0)]
    return MemoryPlan({node: starts[slot] for node, slot in slot_of.items()}, starts[-1])


def _holds(room: Size, size: Size) -> bool:
    return index.is_nonnegative(index.subtract(room, size))
