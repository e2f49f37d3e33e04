"""Decides which products run on narrow factors."""

from dataclasses import replace
from functools import partial

from tilewright.compiler.options import Options
from tilewright.graph.fusion import Group
from tilewright.graph.ir import Graph, Node
from tilewright.graph.narrowing import narrow_to_bfloat16, narrow_to_bytes
from tilewright.graph.passes import optimise
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.kernels.winograd import winograd_gain
from tilewright.kernels.workload import Workload
from tilewright.operators.elementwise import cast
from tilewright.operators.movement import gather
from tilewright.operators.windows import convolution, is_depthwise

# An instruction does this many times the products of float32's, on weights of half the size.
_BFLOAT16_GAIN = 2


def optimised_and_narrowed(graph: Graph, options: Options) -> Graph:
    optimisations, gpu = options.optimisations, options.machine.gpu
    if any("rounded_to" in node.attributes for node in graph.nodes):
        if gpu and gpu.kind == "cuda":
            graph = rewrite(graph, _look_up_halves)
            # Scaled weights could leave float16's range. A scale costs little after the product.
            optimisations -= {"scales"}
        else:
            graph = rewrite(graph, _keep_factors_wide)
    graph = optimise(graph, optimisations)
    if "quantisation" in options.optimisations:
        graph = narrow_to_bytes(graph, options.machine)
    if options.precision == "bf16" and options.is_narrowed:
        graph = narrow_to_bfloat16(graph, partial(_is_faster_in_float32, options))
    return graph


def _look_up_halves(node: Node, rewriter: Rewriter) -> Node | None:
    """gather(float32(table), i) -> float32(gather(table, i)), before folding widens the table."""
    if node.operator is not gather or node.inputs[0].operator is not cast:
        return None
    (table,), positions = node.inputs[0].inputs, node.inputs[1]
    if table.dtype != "float16" or not table.is_constant:
        return None
    rows = rewriter.apply(gather, table, positions, **node.attributes)
    return rewriter.apply(cast, rows, dtype=node.dtype)


def _keep_factors_wide(node: Node, _: Rewriter) -> Node | None:
    """Without tensor cores it is a float32 product, and shares their kernels and tuning records."""
    if "rounded_to" not in node.attributes:
        return None
    return replace(node, attributes={k: v for k, v in node.attributes.items() if k != "rounded_to"})


def _is_faster_in_float32(options: Options, node: Node) -> bool:
    if node.operator is not convolution:
        return False
    if is_depthwise(node.inputs[1].shape, node.attributes["groups"]):
        return True
    workload = Workload(Group([node], node), options.machine)
    return "winograd" in options.optimisations and winograd_gain(workload) > _BFLOAT16_GAIN
