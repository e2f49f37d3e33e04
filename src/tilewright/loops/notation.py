"""Expressions as text, in Python's notation."""

from __future__ import annotations

from collections.abc import Callable

from tilewright import dtypes
from tilewright.loops import index
from tilewright.loops.expr import Buffer, Call, Const, Expr, Load, Sum, Var

Namer = Callable[[Var | Buffer], str]

_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _ATOM = range(7)
_INFIX = {
    "or": ("or", _OR),
    "and": ("and", _AND),
    "lt": ("<", _COMPARISON),
    "le": ("<=", _COMPARISON),
    "eq": ("==", _COMPARISON),
    "ne": ("!=", _COMPARISON),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "floordiv": ("//", _PRODUCT),
    "mod": ("%", _PRODUCT),
}


def format_expression(value: Expr, name: Namer = lambda named: named.name) -> str:
    return _format(value, name, _OR)


def _format(value: Expr, name: Namer, context: int) -> str:
    text, precedence = _text_and_precedence(value, name)
    return f"({text})" if precedence < context else text


def _text_and_precedence(value: Expr, name: Namer) -> tuple[str, int]:
    match value:
        case Const():
            return str(dtypes.to_numpy(value.dtype).type(value.value)), _ATOM
        case Var():
            return name(value), _ATOM
        case Sum():
            return _format_sum(value, name), _SUM
        case Load():
            return f"{name(value.buffer)}[{_listed(value, name) or '()'}]", _ATOM
        case Call(function="not"):
            return f"not {_format(value.operands[0], name, _NOT)}", _NOT
        case Call(function=function) if function in _INFIX:
            symbol, precedence = _INFIX[function]
            first, *others = value.operands
            if precedence == _COMPARISON and first.dtype == dtypes.INDEX:
                first, *others = _balanced(first)
            sides = [_format(other, name, precedence + 1) for other in others]
            return f" {symbol} ".join([_format(first, name, precedence), *sides]), precedence
    assert isinstance(value, Call)
    function = value.dtype if value.function == "cast" else value.function
    return f"{function}({_listed(value, name)})", _ATOM


def _listed(value: Expr, name: Namer) -> str:
    return ", ".join(_format(operand, name, _OR) for operand in value.operands)


def _balanced(difference: Expr) -> tuple[Expr, Expr]:
    """Two sides without minus signs, for a comparison of `difference` with zero."""
    terms, constant = index.terms_of(difference)
    left = index.from_terms({t: s for t, s in terms.items() if s > 0}, max(constant, 0))
    return left, index.subtract(left, difference)


def _format_sum(value: Sum, name: Namer) -> str:
    pairs = sorted(zip(value.operands, value.coefficients, strict=True), key=lambda p: -p[1])
    parts = [
        (scale, _format(term, name, _PRODUCT) + (f" * {abs(scale)}" if abs(scale) != 1 else ""))
        for term, scale in pairs
    ]
    if value.constant:
        position = 0 if parts[0][0] < 0 else len(parts)
        parts.insert(position, (value.constant, str(abs(value.constant))))
    text = " ".join(f"{'-' if scale < 0 else '+'} {part}" for scale, part in parts)
    return text[2:] if parts[0][0] > 0 else f"0 {text}"
