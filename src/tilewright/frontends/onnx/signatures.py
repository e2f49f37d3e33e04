"""Holds a node's inputs and attributes against the signature of its converter."""

import re
from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter, formatannotation
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from tilewright.errors import Error
from tilewright.frontends.onnx.registry import Converter
from tilewright.frontends.values import Plain
from tilewright.graph.ir import Node


def check_signature(
    converter: Converter, operands: Sequence[Plain], attributes: Mapping[str, object]
) -> None:
    """ONNX's checker knows only the standard operators, and not what their inputs are."""
    parameters = converter.signature.parameters
    # A converter with **attributes takes those of ONNX's schema, which the reader has checked.
    takes_all = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
    for key in () if takes_all else attributes:
        if key not in parameters or parameters[key].kind is not Parameter.KEYWORD_ONLY:
            raise Error(f"its attribute {key!r} is not supported")
    try:
        _, *arguments = converter.signature.bind(None, *operands, **attributes).arguments.items()
    except TypeError as error:
        raise Error(f"its inputs or attributes do not fit: {error}") from None
    for name, argument in arguments:
        kind, wanted = parameters[name].kind, parameters[name].annotation
        if kind is Parameter.KEYWORD_ONLY:
            if not _is_of_type(argument, wanted):
                spelling = re.sub(r"\w+\.| \| None", "", formatannotation(wanted))
                raise Error(f"its attribute {name!r} must be of type {spelling}")
        elif kind is not Parameter.VAR_KEYWORD and (
            wanted is Node or isinstance(wanted, UnionType)
        ):
            for operand in argument if kind is Parameter.VAR_POSITIONAL else [argument]:
                if not isinstance(operand, wanted):
                    raise Error(_misfit(name, operand, kind is Parameter.VAR_POSITIONAL))


def _is_of_type(value: object, wanted: Any) -> bool:
    if isinstance(wanted, UnionType):
        return any(
            _is_of_type(value, option) for option in get_args(wanted) if option is not NoneType
        )
    if get_origin(wanted) in (Iterable, Sequence, tuple):
        element, *_ = get_args(wanted)
        return isinstance(value, tuple) and all(_is_of_type(part, element) for part in value)
    return wanted not in (int, float, str) or isinstance(value, wanted)


def _misfit(name: str, operand: Plain, is_one_of_many: bool) -> str:
    if operand is not None:
        kind = "tensor" if isinstance(operand, Node) else "sequence"
        return f"its input {name!r} may not be a {kind}"
    if is_one_of_many:
        return "none of its inputs may be left out"
    return f"its input {name!r} may not be left out"
