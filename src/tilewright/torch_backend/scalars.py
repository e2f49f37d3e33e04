"""The numbers in a graph whose sizes vary.

ONNX agrees with Python on sums and products of integers, but it divides towards zero, and torch's
exporter takes floats for float32. So `int(0.29 * length)` is worked out by Python before each run.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

aten = torch.ops.aten

SIZES = (aten.sym_size.int, aten.sym_numel.default)
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_EXACT = (
    *SIZES, operator.add, operator.sub, operator.mul, operator.neg, operator.mod,
    torch.sym_max, torch.sym_min, torch.sym_sum,
)  # fmt: skip


def evaluate_in_python(graph: Graph) -> set[Node]:
    """Makes the inexact nodes that depend only on the inputs' sizes read those, and gives them."""
    inputs = _integer_inputs(graph)
    evaluated = set()
    for node in graph.nodes:
        number = node.meta.get("val")
        if node.op == "call_function" and isinstance(number, _NUMBERS) and not _is_exact(node):
            symbols = sorted(number.node.expr.free_symbols, key=str)
            if all(symbol in inputs for symbol in symbols):
                node.target = _evaluator(number.node.expr, symbols)
                node.args, node.kwargs = tuple(inputs[symbol] for symbol in symbols), {}
                evaluated.add(node)
    return evaluated


def sizes_of_inputs(graph: Graph) -> dict[Node, tuple[Node, int]]:
    """The integer inputs that are the size of a tensor among the inputs, with it and the axis.

    Read from there, they are open sizes to the compiler. As integers they would be data.
    """
    axes: dict[Any, tuple[Node, int]] = {}
    for node in graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt):
                axes.setdefault(size.node.expr, (node, axis))
    return {node: axes[size] for size, node in _integer_inputs(graph).items() if size in axes}


def _integer_inputs(graph: Graph) -> dict[Any, Node]:
    """By their symbols."""
    inputs = ((node, node.meta.get("val")) for node in graph.find_nodes(op="placeholder"))
    return {x.node.expr: node for node, x in inputs if isinstance(x, torch.SymInt)}


def _is_exact(node: Node) -> bool:
    if node.target is operator.floordiv:
        operands = torch.fx.map_arg(node.args, lambda source: source.meta["val"])
        is_exact = all(statically_known_true(operand >= 0) for operand in operands)
    else:
        is_exact = node.target in _EXACT
    return is_exact and isinstance(node.meta["val"], torch.SymInt)


def _evaluator(formula: Any, symbols: Sequence[Any]) -> Callable[..., Any]:
    def evaluate(*values: int) -> Any:
        known = dict(zip(symbols, values, strict=True))
        return sympy_interp(PythonReferenceAnalysis, known, formula)

    return evaluate
