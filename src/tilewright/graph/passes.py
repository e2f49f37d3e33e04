"""The graph passes, in order, each with the least opt_level at which it runs."""

from collections.abc import Callable

from tilewright.graph.fold import fold_constants, merge_common_subexpressions
from tilewright.graph.ir import Graph
from tilewright.graph.layout import choose_layouts
from tilewright.graph.recognise import recognise_layers
from tilewright.graph.scales import fold_scales
from tilewright.graph.simplify import simplify, simplify_views

GRAPH_PASSES: tuple[tuple[int, Callable[[Graph], Graph]], ...] = (
    (2, fold_constants),
    (1, simplify),
    (2, merge_common_subexpressions),
    (2, recognise_layers),  # after merging, since exporters may write x - mean(x) twice
    (2, choose_layouts),
    (2, recognise_layers),  # again, for the norms over channels, which now come last
    (3, fold_scales),  # after layouts, where channels are always the last axis
    (1, simplify_views),  # after layouts, which follow transposes but not reshapes
    (2, merge_common_subexpressions),
)


def optimise(graph: Graph, opt_level: int) -> Graph:
    for level, graph_pass in GRAPH_PASSES:
        if level <= opt_level:
            graph = graph_pass(graph)
    return graph
