"""The table of converters, each of which builds one version of an ONNX operator.

A converter takes a `Builder`, then the node's inputs in order, then its attributes by keyword. Its
signature therefore says which attributes it understands, and any other is refused.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import onnx

from tilewright.frontends.values import Value
from tilewright.graph.ir import Node
from tilewright.plugins import CUSTOM_OPERATORS
from tilewright.runtime.program import TensorInfo

OLDEST_OPSET = 7
NEWEST_OPSET = 29
# By domain. In a later version, an operator may mean something else.
NEWEST_OPSETS = {"": NEWEST_OPSET, "ai.onnx.preview": 1, "com.microsoft": 1}
# As `since`: wherever ONNX lacks an operator that ONNX Runtime has in the standard domain.
UNOFFICIAL = 0

Convert = Callable[..., Node | Sequence[Value]]
AnyConvert = TypeVar("AnyConvert", bound=Convert)


@dataclass(frozen=True)
class Subgraph:
    """An attribute that is a graph arrives as a function from its inputs to its outputs."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    convert: Callable[..., list[Value]]

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.convert(*inputs)


@dataclass(frozen=True)
class Converter:
    since: int
    convert: Convert
    signature: inspect.Signature
    keeps_types: bool

    def tensors(self, *arguments: object, **attributes: object) -> list[Node]:
        """The results, for composing other operators from one that gives plain tensors."""
        found: Any = self.convert(*arguments, **attributes)
        return [found] if isinstance(found, Node) else list(found)


CONVERTERS: dict[str, list[Converter]] = defaultdict(list)


def converts(
    *operators: str, since: int = OLDEST_OPSET, keeps_types: bool = False
) -> Callable[[AnyConvert], AnyConvert]:
    """Register a converter for the opsets from `since` until the next one's.

    Unless it `keeps_types`, it gets 16-bit floats as float32, and its results are rounded back.
    """

    def register(convert: AnyConvert) -> AnyConvert:
        for operator in operators:
            CONVERTERS[operator].append(
                Converter(since, convert, inspect.signature(convert), keeps_types)
            )
        return convert

    return register


def find_converter(operator: str, opset: int) -> Converter | None:
    if custom := CUSTOM_OPERATORS.get(operator if "." in operator else f".{operator}"):
        return Converter(UNOFFICIAL, custom.convert, inspect.signature(custom.convert), True)
    return _own_converter(operator, opset)


@cache
def _own_converter(operator: str, opset: int) -> Converter | None:
    by_opset = {converter.since: converter for converter in CONVERTERS.get(operator, ())}
    if "." in operator:  # of another domain, whose operators ONNX has no schemas for
        # As in ONNX Runtime, a model need not declare the domain.
        fitting = [since for since in by_opset if since <= opset or not opset]
        return by_opset[max(fitting)] if fitting else None
    if not onnx.defs.has(operator, opset):
        return by_opset.get(UNOFFICIAL)
    version = onnx.defs.get_schema(operator, opset).since_version
    # In an older opset, an operator may already have the meaning that it has in the oldest.
    if onnx.defs.has(operator, OLDEST_OPSET):
        if version == onnx.defs.get_schema(operator, OLDEST_OPSET).since_version:
            opset = max(opset, OLDEST_OPSET)
    fitting = [since for since in by_opset if UNOFFICIAL < since <= opset]
    return by_opset[max(fitting)] if fitting else None
