"""Expressions as text, in Python's notation."""

from __future__ import annotations

from collections.abc import Callable
from textwrap import shorten

from tilewright import dtypes
from tilewright.loops import index
from tilewright.loops.expr import Buffer, Call, Const, Expr, Load, Sum, Var
from tilewright.loops.walks import Walk, each, walked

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
# A longer part gets a name, or the text could double with each level that uses a value twice.
_LONGEST_PART = 400
_LONGEST_TEXT = 60


def format_expression(value: Expr, name: Namer = lambda named: named.name) -> str:
    writer = _Writer(name)
    text, _ = walked(writer.whole(value))
    return f"{text} where {'; '.join(writer.definitions)}" if writer.definitions else text


class _Writer:
    def __init__(self, name: Namer) -> None:
        self.definitions: list[str] = []
        self._name = name
        self._parts: dict[Expr, tuple[str, int]] = {}

    def whole(self, value: Expr) -> Walk[tuple[str, int]]:
        """The text and its precedence."""
        match value:
            case Const():
                return str(dtypes.to_numpy(value.dtype).type(value.value)), _ATOM
            case Var():
                return self._name(value), _ATOM
            case Sum():
                return (yield self._sum(value)), _SUM
            case Load():
                return f"{self._name(value.buffer)}[{(yield self._listed(value)) or '()'}]", _ATOM
            case Call(operands=()) if value.function.startswith('"'):
                return shorten(value.function, _LONGEST_TEXT, placeholder='..."'), _ATOM
            case Call(function="not"):
                return f"not {(yield self._part(value.operands[0], _NOT))}", _NOT
            case Call(function=function) if function in _INFIX:
                symbol, precedence = _INFIX[function]
                first, *others = value.operands
                if precedence == _COMPARISON and first.dtype == dtypes.INDEX:
                    first, *others = _balanced(first)
                sides = yield from each(self._part(other, precedence + 1) for other in others)
                left = yield self._part(first, precedence)
                return f" {symbol} ".join([left, *sides]), precedence
        assert isinstance(value, Call)
        function = value.dtype if value.function == "cast" else value.function
        return f"{function}({(yield self._listed(value))})", _ATOM

    def _part(self, value: Expr, context: int) -> Walk[str]:
        if value not in self._parts:
            text, precedence = yield self.whole(value)
            if len(text) > _LONGEST_PART:
                name = f"_{len(self.definitions)}"
                self.definitions.append(f"{name} = {text}")
                text, precedence = name, _ATOM
            self._parts[value] = text, precedence
        text, precedence = self._parts[value]
        return f"({text})" if precedence < context else text

    def _listed(self, value: Expr) -> Walk[str]:
        return ", ".join((yield from each(self._part(operand, _OR) for operand in value.operands)))

    def _sum(self, value: Sum) -> Walk[str]:
        parts = []
        pairs = zip(value.operands, value.coefficients, strict=True)
        for term, scale in sorted(pairs, key=lambda pair: -pair[1]):
            factor = f" * {abs(scale)}" if abs(scale) != 1 else ""
            parts.append((scale, (yield self._part(term, _PRODUCT)) + factor))
        if value.constant:
            position = 0 if parts[0][0] < 0 else len(parts)
            parts.insert(position, (value.constant, str(abs(value.constant))))
        text = " ".join(f"{'-' if scale < 0 else '+'} {part}" for scale, part in parts)
        return text[2:] if parts[0][0] > 0 else f"0 {text}"


def _balanced(difference: Expr) -> tuple[Expr, Expr]:
    """Two sides without minus signs, for a comparison of `difference` with zero."""
    terms, constant = index.terms_of(difference)
    left = index.from_terms({t: s for t, s in terms.items() if s > 0}, max(constant, 0))
    return left, index.subtract(left, difference)
