"""Turns a graph into the statements that run it: kernel calls, their memory, and control flow.

A tensor lives in the arena if its size is known before the run, and otherwise in a heap slot.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from textwrap import indent
from typing import NamedTuple

from tilewright import dtypes
from tilewright.compiler.entries import Entries
from tilewright.compiler.kernel import symbol_for
from tilewright.compiler.options import Options
from tilewright.compiler.orders import Compiled, compile_groups
from tilewright.compiler.places import byte_buffer, place, request
from tilewright.compiler.precision import optimised_and_narrowed
from tilewright.compiler.weights import Weights
from tilewright.dtypes import BOOL, INDEX
from tilewright.errors import Error
from tilewright.graph.control import BRANCH, LOOP, RESULT
from tilewright.graph.fold import with_folding_room
from tilewright.graph.fusion import MOST_FUSED_NODES, Group, fuse
from tilewright.graph.ir import (
    INPUT,
    SIZE_LIMIT,
    Definition,
    Graph,
    Node,
    Requirement,
    apply,
    labelled,
)
from tilewright.graph.memory import assign_slots, plan_memory
from tilewright.graph.parts import Home, share_memory
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Load, Size, Var
from tilewright.loops.stmt import Define, HeapBuffer, If, Service, Stmt, While, block
from tilewright.operators.caches import IN_PLACE
from tilewright.operators.elementwise import cast
from tilewright.operators.operator import Kind
from tilewright.runtime.memory import check_fits
from tilewright.runtime.program import Step

Locate = Callable[[Node], Load]

_MOST_OPERATIONS = 2**60  # in one kernel: months of work, and near what an index can count


class _Use(NamedTuple):
    symbol: str
    sizes: Mapping[Var, Var]  # what stands for each of the kernel's own


class Sequencer:
    """Holds what the main graph and the graphs inside it share."""

    def __init__(self, main: Graph, options: Options) -> None:
        self._labels, self._interface, self._options = main.labels, main.interface, options
        self._folding_room = with_folding_room(main).folding_room
        self._kernels: dict[str, Compiled] = {}
        self.entries = Entries(list(main.sizes), options.machine, main.derived)
        self.weights = Weights(merges_equal=any(node.operator is BRANCH for node in main.effects))
        self.steps: list[Step] = []
        self.arena = byte_buffer("arena")
        self.arena_bytes: Size = 0

    def run(
        self, graph: Graph, inputs: Sequence[Load], outputs: Sequence[Load], title: str = ""
    ) -> Stmt:
        """`inputs` and `outputs` have the first byte of each. A heap slot grows as it must."""
        graph = replace(graph, interface=self._interface, folding_room=self._folding_room)
        graph = optimised_and_narrowed(graph, self._options)
        self._folding_room = graph.folding_room
        self._options.dump("graph", lambda: self._text(graph, title))
        groups, owners, results = _arrange(graph, "fusion" in self._options.optimisations)
        groups, homes = self._without_copies(graph, groups, owners, results)
        wholes = {node: home.whole for node, home in homes.items()}
        wholes |= {view: wholes.get(owner, owner) for view, owner in owners.items()}
        places = dict(zip([*graph.inputs, *results], [*inputs, *outputs], strict=True))
        places |= {n: places[n.inputs[0]] for n in graph.nodes if n.operator in IN_PLACE}
        places |= self._temporaries(graph, groups, wholes, places)
        uses = self._compile(
            [g for g in groups if g.result.operator.kind is not Kind.CONTROL and g.result.size != 0]
        )

        def locate(node: Node) -> Load:
            node = owners.get(node, node)
            if home := homes.get(node):
                start, width = places[home.whole], dtypes.byte_width(node.dtype)
                return place(start.buffer, start.operands[0] + home.offset * width)
            if node.operator is RESULT:
                return place(controls[node.inputs[0]][node.attributes["number"]])
            return place(self.weights.plain(node)) if node.is_constant else places[node]

        controls: dict[Node, list[HeapBuffer]] = {}
        sizes = _Sizes(graph, owners, self.entries)
        statements = sizes.start(locate)
        for group in groups:
            node = group.result
            if node.operator in (BRANCH, LOOP):
                emit = self._branch if node.operator is BRANCH else self._loop
                statement, controls[node] = emit(node, locate)
                statements.append(statement)
            elif group in uses:
                statements += _room_for(wholes.get(node, node), locate)
                statements.append(self._call(group, uses[group], locate))
            statements += sizes.after(node, locate)
        return block(statements)

    def _text(self, graph: Graph, title: str) -> str:
        text = str(replace(graph, labels=self._labels))
        return f"{title}:\n{indent(text, '    ')}" if title else text

    def _without_copies(
        self, graph: Graph, groups: list[Group], owners: Mapping[Node, Node], results: list[Node]
    ) -> tuple[list[Group], dict[Node, Home]]:
        if self._options.machine.gpu or "fusion" not in self._options.optimisations:
            return groups, {}
        # A size is defined after the kernel that computes its source, so that kernel must stay.
        sources = {owners.get(d.source, d.source) for d in graph.definitions if d.source}

        def may_share(node: Node) -> bool:
            """A part is written early, when sizes that come from data may still be unknown."""
            sizes = (*node.shape, *node.attributes.get("starts", ()))
            return node not in sources and self.entries.is_measurable(*sizes)

        return share_memory(groups, owners, set(results), may_share)

    def _temporaries(
        self,
        graph: Graph,
        groups: Sequence[Group],
        wholes: Mapping[Node, Node],
        given: Mapping[Node, Load],
    ) -> dict[Node, Load]:
        reads = [[wholes.get(node, node) for node in group.inputs] for group in groups]
        # A size may have to wait for an earlier one, so what it is read from lasts to the end.
        kept = [wholes.get(d.source, d.source) for d in graph.definitions if d.source]
        results = [wholes.get(group.result, group.result) for group in groups]

        def steps(is_measurable: bool) -> list[tuple[list[Node], Node | None]]:
            def needs_place(node: Node) -> bool:
                is_temporary = node not in given and node.operator.kind is not Kind.CONTROL
                return is_temporary and self.entries.is_measurable(node.size) == is_measurable

            writes = [node if needs_place(node) else None for node in results]
            return [*zip(reads, writes, strict=True), (kept, None)]

        plan, start = plan_memory(steps(True)), self.arena_bytes
        self.arena_bytes = index.plain(start + plan.size)
        places = {node: place(self.arena, start + at) for node, at in plan.offsets.items()}
        slots: dict[int, HeapBuffer] = defaultdict(self.entries.new_slot)
        return places | {node: place(slots[n]) for node, n in assign_slots(steps(False)).items()}

    def _compile(self, groups: Sequence[Group]) -> dict[Group, _Use]:
        named: dict[Group, tuple[str, list[Var]]] = {}
        new: dict[str, Group] = {}
        for group in groups:
            name, sizes = symbol_for(group, self._options.machine)
            named[group] = (symbol := self._options.symbol_prefix + name), sizes
            if symbol not in self._kernels and new.setdefault(symbol, group) is group:
                if isinstance(size := _bytes(node := group.result), int):
                    check_fits(size, f"The result of node {node.name!r}, {list(node.shape)},")
        self._kernels |= compile_groups(new, self._options)
        for symbol, group in new.items():
            count = index.of(self._kernels[symbol][0].kernel.operations).low
            if count > _MOST_OPERATIONS:
                name = group.result.name
                raise Error(f"Node {name!r} would take {count:.0e} operations. Check its sizes.")
        return {
            group: _Use(symbol, dict(zip(self._kernels[symbol][1], sizes, strict=True)))
            for group, (symbol, sizes) in named.items()
        }

    def _call(self, group: Group, use: _Use, locate: Locate) -> Stmt:
        (compiled, _), sources = self._kernels[use.symbol], group.inputs
        nodes = {tensor: sources[number] for tensor, number in compiled.inputs.items()}
        operands = [
            place(self.weights.packed(compiled.packed[tensor], nodes))
            if tensor in compiled.packed
            else locate(nodes[tensor])
            for tensor in compiled.operands
        ]
        operators = tuple(node.operator.name for node in group.nodes)
        shape = tuple(labelled(size, self._labels) for size in group.result.shape)
        names = tuple(node.name for node in group.nodes)
        where, messages = compiled.kernel.place, compiled.kernel.messages
        self.steps.append(
            Step(use.symbol, compiled.template, operators, names, shape, where, messages)
        )
        return self.entries.invoke(compiled.kernel, [*operands, locate(group.result)], use.sizes)

    def _captured(self, node: Node, locate: Locate) -> tuple[list[Graph], list[Load]]:
        """The node's graphs, and the places of what they read from outside."""
        operands = node.inputs[len(node.inputs) - node.attributes["captured"] :]
        graphs = [region.given(operands) for region in node.attributes["regions"]]
        # A constant has moved into the graphs, which store it in the layout that they want.
        return graphs, [place(self.arena) if n.is_constant else locate(n) for n in operands]

    def _branch(self, node: Node, locate: Locate) -> tuple[Stmt, list[HeapBuffer]]:
        graphs, captured = self._captured(node, locate)
        results = [self.entries.new_slot() for _ in graphs[0].outputs]
        sides = [
            self.run(graph, captured, list(map(place, results)), repr(region))
            for graph, region in zip(graphs, node.attributes["regions"], strict=True)
        ]
        fetch, condition = self.entries.readable(locate(node.inputs[0]), 0, BOOL)
        return block([fetch, If(condition, *sides)]), results

    def _loop(self, node: Node, locate: Locate) -> tuple[Stmt, list[HeapBuffer]]:
        (body,), captured = self._captured(node, locate)
        initial = node.inputs[: len(node.inputs) - len(captured)]
        state, following = ([self.entries.new_slot() for _ in initial] for _ in range(2))
        copies = [Node(INPUT, source.shape, source.dtype, source.name) for source in initial]
        copying = Graph(tuple(copies), {str(number): copy for number, copy in enumerate(copies)})
        title = f"first state of {node.name!r}"
        start = self.run(copying, list(map(locate, initial)), list(map(place, state)), title)

        iteration = Var("iteration")
        stacked = list(body.outputs.values())[len(state) :]
        stacks = [self.entries.new_slot() for _ in stacked]
        ends = [place(s, iteration * _bytes(row)) for s, row in zip(stacks, stacked, strict=True)]
        statements = [
            _define_from(iteration, self.entries, place(state[1]), 0),
            self.run(
                body,
                [*map(place, state), *captured],
                [*map(place, following), *ends],
                repr(node.attributes["regions"][0]),
            ),
            *(request(Service.SWAP, a.slot, b.slot) for a, b in zip(state, following, strict=True)),
        ]
        fetch, goes_on = self.entries.readable(place(state[0]), 0, BOOL)
        return block([start, fetch, While(goes_on, block([*statements, fetch]))]), state + stacks


class _Sizes:
    """Defines each size of a graph, and checks each requirement, as soon as that is possible."""

    def __init__(self, graph: Graph, owners: Mapping[Node, Node], entries: Entries) -> None:
        self._owners, self._entries = owners, entries
        self._waiting = deque(graph.definitions)
        self._computed: set[Node] = set()
        ranks = {definition.size: rank for rank, definition in enumerate(graph.definitions)}
        self._checks: dict[Var | None, list[Requirement]] = defaultdict(list)
        for requirement in graph.requirements:
            own = requirement.condition.variables & ranks.keys()
            self._checks[max(own, key=ranks.__getitem__, default=None)].append(requirement)

    def start(self, locate: Locate) -> list[Stmt]:
        return [*map(self._entries.check, self._checks[None]), *self._ready(locate)]

    def after(self, node: Node, locate: Locate) -> list[Stmt]:
        self._computed.add(node)
        return self._ready(locate)

    def _ready(self, locate: Locate) -> list[Stmt]:
        statements: list[Stmt] = []
        while self._waiting and self._is_ready(self._waiting[0]):
            size, value, source = vars(self._waiting.popleft()).values()
            statements.append(
                _define_from(size, self._entries, locate(source), value)
                if source
                else Define(size, index.of(value))
            )
            statements += map(self._entries.check, self._checks[size])
        return statements

    def _is_ready(self, definition: Definition) -> bool:
        if definition.source is None:
            return True
        owner = self._owners.get(definition.source, definition.source)
        return owner.operator.kind is Kind.SOURCE or owner in self._computed


def _define_from(size: Var, entries: Entries, start: Load, position: Size) -> Stmt:
    """An int64 from data. It is clamped so that sums of a few of them cannot overflow."""
    fetch, number = entries.readable(start, position, "int64")
    value = index.minimum(index.maximum(arithmetic.cast(number, INDEX), -SIZE_LIMIT), SIZE_LIMIT)
    return block([fetch, Define(size, value)])


def _room_for(node: Node, locate: Locate) -> list[Stmt]:
    start = locate(node)
    if not isinstance(start.buffer, HeapBuffer):
        return []
    return [request(Service.RESERVE, start.buffer.slot, start.operands[0] + _bytes(node))]


def _bytes(node: Node) -> Size:
    return index.plain(node.size * dtypes.byte_width(node.dtype))


def _arrange(graph: Graph, fuses: bool) -> tuple[list[Group], dict[Node, Node], list[Node]]:
    """The groups that do work, the node whose memory each view shares, and for each output the
    node that is computed straight into its destination."""
    groups: list[Group] = []
    owners: dict[Node, Node] = {}
    for group in fuse(graph, MOST_FUSED_NODES if fuses else 1):
        if group.is_view:
            (source,) = group.inputs
            owners[group.result] = owners.get(source, source)
        else:
            groups.append(group)
    unclaimed = {g.result for g in groups if g.result.operator.kind is not Kind.CONTROL}
    unclaimed -= {node for node in unclaimed if node.operator in IN_PLACE}
    results = []
    for node in graph.outputs.values():
        result = owners.get(node, node)
        if result not in unclaimed:  # an input, a constant, or another output
            result = apply(cast, node, name=node.name, dtype=node.dtype)
            groups.append(Group([result]))
        unclaimed.discard(result)
        results.append(result)
    return groups, owners, results
