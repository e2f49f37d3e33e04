"""Divides a graph of ATen operators between compiled programs and torch.

Programs take and give dense tensors that share no memory. So torch keeps what they cannot do as
eager code expects: it makes the views among the results, draws random numbers from its own
generators, and raises when an assertion fails. A draw that reads a computed tensor ends one
program, and starts the next.

    def forward(x, w):                      def forward(x, w):
        y = relu(mm(x, w))           ->         (y,) = program(x, w)
        return y, select(y, 0, 0)               return y, select(y, 0, 0)
"""

import operator
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tilewright.torch_backend import scalars
from tilewright.torch_backend.decompositions import is_random
from tilewright.torch_backend.program import Program
from tilewright.torch_backend.rewrites import append, is_view
from tilewright.torch_backend.settings import Settings
from tilewright.torch_backend.tensors import inverse, memory_order

aten = torch.ops.aten

_ASSERTIONS = (aten._assert_async.default, aten._assert_async.msg, aten._assert_scalar.default)


def with_programs(module: GraphModule, weights: Set[Node], settings: Settings) -> GraphModule:
    """`weights` are the inputs that seldom change."""
    return _Partition(module, weights, settings).outer()


class _Partition:
    def __init__(self, module: GraphModule, weights: Set[Node], settings: Settings) -> None:
        self._module, self._settings = module, settings
        self._nodes: list[Node] = list(module.graph.nodes)
        self._constants = {node for node in weights if settings.constant_weights and _gains(node)}
        self._constants.update(node for node in self._nodes if node.op == "get_attr")
        self._evaluated = scalars.evaluate_in_python(module.graph)
        self._stages = _stages(self._nodes)
        self._roots = [
            *module.graph.find_nodes(op="placeholder"),
            *(node for node in self._nodes if is_random(node.target)),
            *(node for node in self._nodes if node.target in _ASSERTIONS),
            module.graph.output_node(),
        ]
        self._results = self._read_elsewhere()
        self._outer = Graph()
        self._copies: dict[Node, Node] = {}

    def outer(self) -> GraphModule:
        for node in self._roots:
            self._copy(node)
        return GraphModule(self._module, self._outer)

    def _read_elsewhere(self) -> set[Node]:
        """The computed nodes that torch reads, or a later program."""
        stages = self._stages
        found = _ancestors(self._roots, stages.__contains__) & stages.keys()
        for node, stage in stages.items():
            read = _ancestors(node.all_input_nodes, stages.__contains__)
            found.update(source for source in read if stages.get(source, stage) != stage)
        return found

    def _copy(self, node: Node) -> Node:
        """The node's counterpart in the outer graph."""
        if node not in self._copies:
            if node in self._stages:
                self._call_program(self._stages[node])
            else:
                self._copies[node] = self._outer.node_copy(node, self._copy)
        return self._copies[node]

    def _call_program(self, stage: int) -> None:
        def is_given(node: Node) -> bool:
            is_copied = _is_free(node) and node not in self._evaluated
            is_own = self._stages.get(node) == stage or _is_subgraph(node)
            return not is_own and not is_copied

        results = [n for n in self._nodes if n in self._results and self._stages[n] == stage]
        needed = _ancestors(results, is_given)
        given = [node for node in self._nodes if node in needed and is_given(node)]
        graph = self._inner(given, [node for node in self._nodes if node in needed], results)
        program = Program(graph, [node in self._constants for node in given], self._settings)
        call = self._outer.call_function(program.run, tuple(map(self._argument, given)))
        for number, node in enumerate(results):
            result = self._outer.call_function(operator.getitem, (call, number))
            self._copies[node] = self._permuted(result, inverse(memory_order(node.meta["val"])))

    def _argument(self, node: Node) -> Node:
        if scalars.is_natural(node.meta["val"]):
            return self._outer.call_function(scalars.as_size, (self._copy(node),))
        return self._permuted(self._copy(node), memory_order(node.meta["val"]))

    def _permuted(self, node: Node, order: Sequence[int]) -> Node:
        return self._outer.call_method("permute", (node, order)) if order else node

    def _inner(self, given: list[Node], nodes: list[Node], results: list[Node]) -> GraphModule:
        """It takes and gives each tensor with its axes in the order that they have in memory."""
        graph = Graph()
        parameters = {node: graph.placeholder(node.name) for node in given}
        copies = {node: _received(parameters[node], node.meta["val"]) for node in given}
        for node in nodes:
            if node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        for node in results:
            if order := memory_order(node.meta["val"]):
                copies[node] = append(graph, aten.permute.default, copies[node], order)
        graph.output([copies[node] for node in results])
        return GraphModule(self._module, graph)


def _received(parameter: Node, example: Any) -> Node:
    """Undoes, inside a program, what was done to an argument on its way there."""
    if scalars.is_natural(example):
        parameter.meta["val"] = scalars.as_size(example)
        return append(parameter.graph, aten.sym_size.int, parameter, 0)
    if order := memory_order(example):
        parameter.meta["val"] = example.permute(order)
        return append(parameter.graph, aten.permute.default, parameter, inverse(order))
    parameter.meta["val"] = example
    return parameter


def _stages(nodes: Iterable[Node]) -> dict[Node, int]:
    """For each node that a program computes, that program's number."""
    stages: dict[Node, int] = {}
    stage = 0
    for node in nodes:
        if is_random(node.target):
            stage += stage in map(stages.get, _ancestors([node], stages.__contains__))
        elif _is_computed(node):
            stages[node] = stage
    return stages


def _is_computed(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_computed(node.args[0])
    is_left_to_torch = is_random(node.target) or node.target in _ASSERTIONS
    return node.op == "call_function" and not is_left_to_torch and not _is_free(node)


def _is_free(node: Node) -> bool:
    """A view, or work on Python's numbers. Each graph that needs one has its own copy."""
    if node.target is operator.getitem:
        return _is_free(node.args[0])
    if isinstance(node.target, torch._ops.OperatorBase):
        return is_view(node) or node.target in (*scalars.SIZES, aten._local_scalar_dense.default)
    return node.op == "call_function"


def _is_subgraph(node: Node) -> bool:
    return node.op == "get_attr" and not isinstance(node.meta.get("val"), torch.Tensor)


def _ancestors(nodes: Iterable[Node], is_last: Callable[[Node], bool]) -> set[Node]:
    """Themselves included."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if is_last(node) else node.all_input_nodes
    return found


def _gains(weight: Node) -> bool:
    """From being a constant. A table whose rows are only looked up is best read where it lies."""
    is_table = all(user.target is aten.embedding.default for user in weight.users)
    return not is_table and all(isinstance(size, int) for size in weight.meta["val"].shape)
