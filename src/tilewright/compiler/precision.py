"""Decides which products run on narrow factors."""

from functools import partial

from tilewright.compiler.options import Options
from tilewright.graph.fusion import Group
from tilewright.graph.ir import Graph, Node
from tilewright.graph.narrowing import narrow_to_bfloat16, narrow_to_bytes
from tilewright.kernels.winograd import winograd_gain
from tilewright.kernels.workload import Workload
from tilewright.operators.windows import convolution, is_depthwise

# An instruction does this many times the products of float32's, on weights of half the size.
_BFLOAT16_GAIN = 2


def narrow_products(graph: Graph, options: Options) -> Graph:
    if "quantisation" in options.optimisations:
        graph = narrow_to_bytes(graph, options.machine)
    if options.precision == "bf16" and options.is_narrowed:
        graph = narrow_to_bfloat16(graph, partial(_is_faster_in_float32, options))
    return graph


def _is_faster_in_float32(options: Options, node: Node) -> bool:
    if node.operator is not convolution:
        return False
    if is_depthwise(node.inputs[1].shape, node.attributes["groups"]):
        return True
    workload = Workload(Group([node], node), options.machine)
    return "winograd" in options.optimisations and winograd_gain(workload) > _BFLOAT16_GAIN
