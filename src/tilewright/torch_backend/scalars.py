"""The numbers in a graph whose sizes vary.

ONNX agrees with Python on sums and products of integers, but it divides towards zero, and torch's
exporter takes floats for float32. So `int(0.29 * length)` is worked out by Python before each run.
"""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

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
                node.target = _evaluator(number.node.expr, symbols, number.node.pytype)
                node.args, node.kwargs = tuple(inputs[symbol] for symbol in symbols), {}
                evaluated.add(node)
    return evaluated


def is_natural(example: Any) -> bool:
    return isinstance(example, torch.SymInt) and statically_known_true(example >= 0)


def has_natural_operands(node: Node) -> bool:
    operands = map_arg(node.args, lambda source: source.meta["val"])
    return all(statically_known_true(operand >= 0) for operand in operands)


def as_size(number: int) -> torch.Tensor:
    """As the size of an empty tensor, a number is an open size to the compiler, and not data."""
    return torch.empty(number, 0, dtype=torch.uint8, device="cpu")


def _integer_inputs(graph: Graph) -> dict[Any, Node]:
    """By their symbols."""
    inputs = ((node, node.meta.get("val")) for node in graph.find_nodes(op="placeholder"))
    return {x.node.expr: node for node, x in inputs if isinstance(x, torch.SymInt)}


def _is_exact(node: Node) -> bool:
    is_plain_quotient = node.target is operator.floordiv and has_natural_operands(node)
    return isinstance(node.meta["val"], torch.SymInt) and (
        node.target in _EXACT or is_plain_quotient
    )


def _evaluator(formula: Any, symbols: Sequence[Any], kind: type) -> Callable[..., Any]:
    @lru_cache
    def evaluate(*values: int) -> Any:
        return kind(formula.subs(dict(zip(symbols, values, strict=True))))

    return evaluate
