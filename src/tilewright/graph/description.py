"""A fused group as JSON, without its names and weights.

Tuning records are keyed by this form, and worker processes rebuild the group from it.
"""

import math
import pkgutil
from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from tilewright import dtypes, operators
from tilewright.graph.fusion import Group
from tilewright.graph.ir import INPUT, Node, apply, constant
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Call, Const, Expr, Sum, Var
from tilewright.operators.attention import Adjustment
from tilewright.operators.operator import Kind, Operator
from tilewright.operators.windows import Window
from tilewright.plugins import CUSTOM_OPERATORS

_STRUCTURES = {"window": Window, "adjustment": Adjustment}


def describe(group: Group) -> tuple[dict[str, Any], list[Var]]:
    """The description, and the open sizes that it refers to by number."""
    numbers = {node: number for number, node in enumerate([*group.inputs, *group.nodes])}
    sizes: list[Var] = []

    def source(node: Node) -> dict[str, Any]:
        entry = {"dtype": node.dtype, "shape": encoded(node.shape, sizes)}
        if node.scalar is not None:
            return entry | {"value": encoded(node.scalar, sizes)}
        return entry | {"is_weight": node.is_constant}

    def step(node: Node) -> dict[str, Any]:
        return {
            "operator": node.operator.name,
            "inputs": [numbers[operand] for operand in node.inputs],
            "attributes": {key: encoded(value, sizes) for key, value in node.attributes.items()},
        }

    return {"inputs": list(map(source, group.inputs)), "nodes": list(map(step, group.nodes))}, sizes


def described_group(description: dict[str, Any]) -> tuple[Group, list[Var]]:
    """The inverse of `describe`. Weights are zeros that take no memory."""
    sizes: list[Var] = []
    nodes, group = [], Group()
    for entry in description["inputs"]:
        shape, dtype = decoded(entry["shape"], sizes), entry["dtype"]
        if "value" in entry or entry["is_weight"]:
            value = np.array(decoded(entry.get("value", 0), sizes), dtypes.to_numpy(dtype))
            nodes.append(constant(np.broadcast_to(value, shape)))
        else:
            nodes.append(Node(INPUT, shape, dtype, ""))
    for entry in description["nodes"]:
        attributes = {key: decoded(value, sizes) for key, value in entry["attributes"].items()}
        operands = (nodes[number] for number in entry["inputs"])
        nodes.append(node := apply(operator_named(entry["operator"]), *operands, **attributes))
        group.nodes.append(node)
        if node.operator.kind is Kind.ANCHOR:
            group.anchor = node
    return group, sizes


def operator_named(name: str) -> Operator:
    return named_operators().get(name) or CUSTOM_OPERATORS[name]


@cache
def named_operators() -> dict[str, Operator]:
    modules = pkgutil.iter_modules(operators.__path__, f"{operators.__name__}.")
    members = (member for module in modules for member in vars(import_module(module.name)).values())
    return {member.name: member for member in members if isinstance(member, Operator)}


def encoded(value: Any, sizes: list[Var]) -> Any:
    """What JSON has no form for becomes an object with one key, which says what it is."""

    def each(values: Sequence[Any]) -> list[Any]:
        return [encoded(part, sizes) for part in values]

    match value:
        case tuple():
            return each(value)
        case np.generic():
            return encoded(value.item(), sizes)
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case Operator():
            return {"operator": value.name}
        case Const():
            return encoded(value.value, sizes)
        case Var():
            if not any(size is value for size in sizes):
                sizes.append(value)
            number = next(number for number, size in enumerate(sizes) if size is value)
            return {"size": each((number, value.start))}
        case Sum():
            return {"sum": each((value.operands, value.coefficients, value.constant))}
        case Call():
            return {"call": each((value.function, value.operands, value.dtype))}
    for tag, structure in _STRUCTURES.items():
        if isinstance(value, structure):
            return {tag: each([getattr(value, field.name) for field in fields(structure)])}
    return value


def decoded(value: Any, sizes: list[Var]) -> Any:
    if isinstance(value, list):
        return tuple(decoded(part, sizes) for part in value)
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    match tag, decoded(content, sizes):
        case "float", text:
            return float(text)
        case "operator", name:
            return named_operators()[name]
        case "size", (number, least):
            if number == len(sizes):
                sizes.append(Var(f"size{number}", start=least))
            return sizes[number]
        case "sum", (terms, coefficients, offset):
            return index.combine(zip(terms, coefficients, strict=True), offset)
        case "call", (function, parts, dtype):
            operands: tuple[Expr, ...] = tuple(map(index.of, parts))
            return arithmetic.rebuild_call(Call(function, operands, dtype), operands)
        case _, parts:
            return _STRUCTURES[tag](*parts)
