"""What the converters of this domain share."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.registry import AnyConvert, converts, find_converter
from tilewright.graph.ir import Node
from tilewright.operators.elementwise import add

Integers = Sequence[int] | None

_OPSET = 21


def converts_microsoft(
    *names: str, keeps_types: bool = False
) -> Callable[[AnyConvert], AnyConvert]:
    operators = (f"com.microsoft.{name}" for name in names)
    return converts(*operators, since=1, keeps_types=keeps_types)


def standard_results(
    name: str, build: Builder, *inputs: Node | None, opset: int = _OPSET, **more: Any
) -> Sequence[Node]:
    """The results of one of ONNX's own operators."""
    converter = find_converter(name, opset)
    assert converter is not None
    return converter.tensors(build, *inputs, **more)


def standard(name: str, build: Builder, *inputs: Node | None, **more: Any) -> Node:
    return standard_results(name, build, *inputs, **more)[0]


def biased(build: Builder, x: Node, bias: Node | None) -> Node:
    return x if bias is None else build(add, x, bias)


def refuse_for_gpus(**are_set: int) -> None:
    """For attributes that only ONNX Runtime's GPU kernels take."""
    if names := [name for name, is_set in are_set.items() if is_set]:
        raise Error(f"its {names[0]} is not supported. Build the model for a CPU, without that")
