"""Decides which products run on narrow factors."""

from dataclasses import replace
from functools import partial

from tilewright.compiler.backend import backend_for
from tilewright.compiler.options import Options
from tilewright.graph.attention import read_halves_in_attention
from tilewright.graph.fusion import Group
from tilewright.graph.ir import Graph, Node
from tilewright.graph.narrowing import narrow_to_bfloat16, narrow_to_bytes, shorten_tables
from tilewright.graph.passes import optimise
from tilewright.graph.rewrite import Rewriter, rewrite
from tilewright.kernels.amx_matmul import suits_amx
from tilewright.kernels.rounded_matmul import has_dot_products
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
            graph = rewrite(graph, partial(_without, "rounded_to"))
    graph = optimise(graph, optimisations)
    if any("may_round" in node.attributes for node in graph.nodes):
        rounds = "rounding" in optimisations and not gpu and has_dot_products(options.machine)
        graph = rewrite(graph, shorten_tables if rounds else partial(_without, "may_round"))
    if "quantisation" in options.optimisations:
        products = backend_for(options.machine)._dot_products(options.machine)
        # AMX takes any signs, but these are VNNI's, which does the products too small for tiles.
        on_tiles = options.machine.amx_product("uint8", "int8")
        graph = narrow_to_bytes(graph, [on_tiles, *products] if on_tiles else products)
    if options.precision == "bf16" and options.is_narrowed:
        graph = narrow_to_bfloat16(graph, partial(_is_faster_in_float32, options))
    if "recognition" in optimisations and any(node.dtype == "float16" for node in graph.nodes):
        graph = rewrite(graph, read_halves_in_attention)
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


def _without(attribute: str, node: Node, _: Rewriter) -> Node | None:
    """Then it is a float32 product, and shares their kernels and tuning records."""
    if attribute not in node.attributes:
        return None
    return replace(node, attributes={k: v for k, v in node.attributes.items() if k != attribute})


def _is_faster_in_float32(options: Options, node: Node) -> bool:
    machine, factors = options.machine, ("bfloat16", "bfloat16")
    if on_tiles := machine.amx_product(*factors):
        if suits_amx(Workload(Group([node], node), machine), on_tiles):
            return False
        if not machine.dot_product(*factors):
            return True
    if node.operator is not convolution:
        return False
    if is_depthwise(node.inputs[1].shape, node.attributes["groups"]):
        return True
    workload = Workload(Group([node], node), machine)
    return "winograd" in options.optimisations and winograd_gain(workload) > _BFLOAT16_GAIN
