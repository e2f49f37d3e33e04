"""The optimisations, and the order of the graph passes that carry them out."""

from collections.abc import Callable, Container

from tilewright.graph.fold import fold_constants, merge_common_subexpressions
from tilewright.graph.ir import Graph
from tilewright.graph.layout import choose_layouts
from tilewright.graph.quantisation import compute_on_codes, shorten_requantising
from tilewright.graph.recognise import recognise_layers
from tilewright.graph.rows import drop_unread_rows
from tilewright.graph.scales import fold_scales
from tilewright.graph.siblings import merge_sibling_products
from tilewright.graph.simplify import simplify, simplify_views

# The least opt_level of each. Fusion, Winograd's method and rounding come after the passes.
LEVELS = {
    "simplification": 1,
    "fusion": 1,
    "constants": 2,
    "quantisation": 2,
    "subexpressions": 2,
    "recognition": 2,
    "layouts": 2,
    "scales": 3,
    "winograd": 3,
    "rounding": 3,
}

Passes = tuple[tuple[str, Callable[[Graph], Graph]], ...]

GRAPH_PASSES: Passes = (
    ("quantisation", compute_on_codes),  # first, or folding would turn the weights into floats
    ("constants", fold_constants),
    ("simplification", simplify),
    ("subexpressions", merge_common_subexpressions),
    ("recognition", recognise_layers),  # after merging, since exporters may write x - mean(x) twice
    ("layouts", choose_layouts),
    ("recognition", recognise_layers),  # again, for the norms over channels, which now come last
    ("scales", fold_scales),  # after layouts, where channels are always the last axis
    ("scales", shorten_requantising),
    ("simplification", simplify_views),  # after layouts, which follow transposes but not reshapes
    ("subexpressions", merge_common_subexpressions),
)
# These follow for models with state only, so that others keep their kernels and tuning records.
STATE_PASSES: Passes = (
    ("simplification", drop_unread_rows),
    ("constants", merge_sibling_products),  # second, since its slices would stop the first
)


def optimise(graph: Graph, optimisations: Container[str]) -> Graph:
    for name, graph_pass in GRAPH_PASSES + (STATE_PASSES if graph.interface.state else ()):
        if name in optimisations:
            graph = graph_pass(graph)
    return graph
