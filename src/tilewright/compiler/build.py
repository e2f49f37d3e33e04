"""From a graph to a program."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tilewright import dtypes
from tilewright.compiler.entries import KernelCall, byte_buffer, place, platform_of, program_objects
from tilewright.compiler.kernel import GroupKernel, compile_group, symbol_for
from tilewright.compiler.options import Options
from tilewright.compiler.weights import Weights
from tilewright.graph.fusion import MOST_FUSED_NODES, Group, fuse
from tilewright.graph.ir import Graph, Node, apply
from tilewright.graph.memory import plan_memory
from tilewright.graph.passes import optimise
from tilewright.loops.expr import Load
from tilewright.operators.elementwise import cast
from tilewright.runtime.memory import check_fits
from tilewright.runtime.program import Program, Step, TensorInfo

Kernels = dict[str, GroupKernel]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Lowering makes many small objects and few cycles, so searching for those only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def build_program(graph: Graph, options: Options) -> Program:
    options.progress("Optimising the graph", 0, None)
    graph = optimise(graph, options.opt_level)
    options.dump("graph", graph.__str__)
    groups, owners, results = _arrange(graph, options.opt_level)
    symbols = [symbol_for(group) for group in groups]
    kernels = _compile_kernels(dict(zip(symbols, groups, strict=True)), options)

    def owner(node: Node) -> Node:
        return owners.get(node, node)

    arena = byte_buffer("arena")
    given = {node: byte_buffer(f"input{number}") for number, node in enumerate(graph.inputs)}
    given |= {node: byte_buffer(f"output{number}") for number, node in enumerate(results)}
    plan = plan_memory(
        [(list(map(owner, g.inputs)), None if g.result in given else g.result) for g in groups]
    )
    weights = Weights()

    def locate(node: Node) -> Load:
        node = owner(node)
        if node in given:
            return place(given[node])
        return place(weights.plain(node)) if node.is_constant else place(arena, plan.offsets[node])

    calls, steps = [], []
    for group, symbol in zip(groups, symbols, strict=True):
        compiled, sources = kernels[symbol], group.inputs
        nodes = {tensor: sources[number] for tensor, number in compiled.workload.inputs.items()}
        packed = compiled.workload.packed
        operands = [
            place(weights.packed(packed[tensor], nodes))
            if tensor in packed
            else locate(nodes[tensor])
            for tensor in compiled.operands
        ]
        calls.append(KernelCall(compiled.kernel, (*operands, locate(group.result))))
        operators = tuple(node.operator.name for node in group.nodes)
        names = tuple(node.name for node in group.nodes)
        steps.append(
            Step(symbol, compiled.template, operators, names, graph.labelled(group.result.shape))
        )

    buffers = [arena, *given.values(), *weights.buffers]
    shapes = [node.shape for node in graph.outputs.values()]
    return Program(
        platform=platform_of(options.machine),
        inputs=_described({node.name: node for node in graph.inputs}, graph),
        outputs=_described(graph.outputs, graph),
        sizes=tuple(graph.sizes.values()),
        requirements=tuple(requirement.message for requirement in graph.requirements),
        steps=tuple(steps),
        arena_bytes=plan.size if isinstance(plan.size, int) else None,
        weights=weights.compute(options.progress),  # while LLVM finishes the last kernel
        objects=program_objects(
            calls, buffers, list(graph.sizes), graph.requirements, plan.size, shapes, options
        ),
    )


def _arrange(graph: Graph, opt_level: int) -> tuple[list[Group], dict[Node, Node], list[Node]]:
    """The groups that need a kernel, the node whose memory each view shares, and for each output
    the node that is computed straight into the caller's array."""
    groups: list[Group] = []
    owners: dict[Node, Node] = {}
    for group in fuse(graph, MOST_FUSED_NODES if opt_level else 1):
        if group.is_view:
            (source,) = group.inputs
            owners[group.result] = owners.get(source, source)
        else:
            groups.append(group)
    unclaimed = {group.result for group in groups}
    results = []
    for node in graph.outputs.values():
        result = owners.get(node, node)
        if result not in unclaimed:  # an input, a constant, or another output
            result = apply(cast, node, name=node.name, dtype=node.dtype)
            groups.append(Group([result]))
        unclaimed.discard(result)
        results.append(result)
    return groups, owners, results


def _compile_kernels(groups: Mapping[str, Group], options: Options) -> Kernels:
    kernels = {}
    for number, (symbol, group) in enumerate(groups.items()):
        options.progress("Compiling kernels", number, len(groups))
        if isinstance(size := group.result.size, int):
            purpose = f"The result of node {group.result.name!r}, {list(group.result.shape)},"
            check_fits(size * dtypes.byte_width(group.result.dtype), purpose)
        kernels[symbol] = compile_group(group, symbol, options)
    return kernels


def _described(nodes: Mapping[str, Node], graph: Graph) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(name, graph.labelled(n.shape), n.dtype) for name, n in nodes.items())
