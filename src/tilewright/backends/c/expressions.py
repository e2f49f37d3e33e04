"""Translates expressions to C.

A value that a statement uses twice gets a variable. Both sides of a select may be computed, so
each load that could stray carries the condition under which it is wanted.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from tilewright import dtypes
from tilewright.backends.c.dialects import Dialect
from tilewright.dtypes import BOOL, INDEX
from tilewright.loops import arithmetic, calls, index
from tilewright.loops.arithmetic import TRUE
from tilewright.loops.expr import Buffer, Call, Const, Expr, Load, Sum, Var
from tilewright.loops.rewrite import adds_checks, guard_steps, is_inside, select_sides
from tilewright.loops.walks import Walk, each, walked
from tilewright.runtime.abi import CODES_PER_STEP

# How elements are stored. A bool is a byte, and a type without arithmetic is its bits. Each name is
# one word, to follow OpenCL's `as_`. That language reserves such as `int64` for vectors.
C_TYPES = {
    **{f"int{8 << n}": name for n, name in enumerate(("schar", "short", "int", "signed64"))},
    **{f"uint{8 << n}": name for n, name in enumerate(("uchar", "ushort", "uint", "unsigned64"))},
    **dict.fromkeys(dtypes.HALVES, "ushort"),
    **dict.fromkeys(dtypes.TINY, "uchar"),
    BOOL: "uchar",
    INDEX: "signed64",
    "float32": "float",
    "float64": "double",
}
_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|",
    "bit_and": "&", "bit_or": "|", "bit_xor": "^", "shift_left": "<<", "shift_right": ">>",
}  # fmt: skip
_WRAPPING = ("add", "sub", "mul", "shift_left")
_LIBRARY_NAMES = {"abs": "fabs", "round": "rint", "rem": "fmod"}
_INT_LIMIT = 2**31 - 1
_LONGEST_TEXT = 80
_ATOM = re.compile(r"[\w.]+")


def c_type(value: Expr) -> str:
    """An index that is known to fit takes 32 bits, which is a GPU's own width."""
    if value.dtype == INDEX and _magnitude(value) <= _INT_LIMIT:
        return "int"
    return "bool" if value.dtype == BOOL else C_TYPES[value.dtype]


def _magnitude(value: Expr) -> float:
    return max(-value.low, value.high)


class ExpressionWriter:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.lines: list[str] = []
        self.depth = 1
        self._names: dict[Var | Buffer, str] = {}
        self._variable_count = 0
        self._uses: Counter[Expr] = Counter()
        self._texts: dict[tuple[Expr, Expr], str] = {}

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def name(self, named: Var | Buffer) -> str:
        """A user's name is only a hint. The number keeps it apart from keywords and macros."""
        if named not in self._names:
            words = re.findall("[a-z][a-z0-9]*", named.name.lower())
            self._names[named] = f"{'_'.join(words)[:40] or 'x'}_{len(self._names)}"
        return self._names[named]

    def begin(self, roots: Iterable[Expr]) -> None:
        """Start on the expressions of one statement."""
        self._texts, self._uses, pending = {}, Counter(), list(roots)
        while pending:
            self._uses[value := pending.pop()] += 1
            if self._uses[value] == 1:
                pending += value.operands

    def element(self, load: Load, guard: Expr = TRUE) -> str:
        return f"{self.name(load.buffer)}[{bare(self.value(load.operands[0], guard))}]"

    def value(self, expression: Expr, guard: Expr = TRUE) -> str:
        """Text that any operator can apply to. It reads memory only where `guard` holds."""
        return walked(self._value(expression, guard))

    def _value(self, expression: Expr, guard: Expr) -> Walk[str]:
        if isinstance(expression, Const):
            return self._literal(expression)
        if isinstance(expression, Var):
            return self.name(expression)
        key = (expression, TRUE if expression.is_movable else guard)
        if (text := self._texts.get(key)) is None:
            text = yield self._compute(*key)
            if self._uses[expression] > 1 or len(text) > _LONGEST_TEXT:
                text = self._variable(text, expression)
            self._texts[key] = text
        return text

    def _variable(self, text: str, value: Expr) -> str:
        if _ATOM.fullmatch(text):
            return text
        self._variable_count += 1
        self.line(f"const {c_type(value)} v{self._variable_count} = {bare(text)};")
        return f"v{self._variable_count}"

    def _literal(self, constant: Const) -> str:
        number, dtype = constant.value, constant.dtype
        if dtype == BOOL:
            return "true" if number else "false"
        if dtype in dtypes.HALVES or dtype in dtypes.TINY or not math.isfinite(number):
            bits = Const(dtypes.bits_of(number, dtype), f"uint{8 * dtypes.byte_width(dtype)}")
            return self._reinterpreted(self._literal(bits), dtype)
        if dtypes.is_float(dtype):
            text = f"{np.float32(number)}f" if dtype == "float32" else repr(float(number))
        elif c_type(constant) == "int" and abs(number) <= _INT_LIMIT:
            text = str(number)
        else:
            # C has no negative literals, so the least integer cannot be written with a sign.
            text = (
                f"({c_type(constant)}){number % 2**64}U"
                if number < 0
                else f"({c_type(constant)}){number}U"
            )
        return text if _ATOM.fullmatch(text) else f"({text})"

    def _reinterpreted(self, text: str, dtype: str) -> str:
        return self.dialect.reinterpret.format(type=C_TYPES[dtype], value=text)

    def _compute(self, expression: Expr, guard: Expr) -> Walk[str]:
        if isinstance(expression, Load):
            return self._load(expression, guard)
        if isinstance(expression, Sum):
            return (yield from self._sum(expression, guard))
        assert isinstance(expression, Call)
        match expression.function:
            case "select":
                return (yield from self._select(expression, guard))
            case "checked":
                return self._checked(expression, guard)
            case "shuffle" | "block_read" as function:
                # In a variable, since all threads must get here, whichever side they then select.
                source, *others = expression.operands
                assert isinstance(source, Load)
                texts = self.element(source), *map(self.value, others)
                return self._variable(self.dialect.calls[function].format(*texts), expression)
        operands = yield from each(self._value(operand, guard) for operand in expression.operands)
        if calls.is_foreign(expression):
            return f"{calls.callee_of(expression).name}({', '.join(map(bare, operands))})"
        return self._call(expression, operands)

    def _load(self, load: Load, guard: Expr) -> str:
        text, reads = self.element(load, guard), TRUE if is_inside(load) else guard
        if load.may_fail:  # a failed check reads at position 0, which an empty array lacks
            reads = arithmetic.all_of([reads, index.less(0, load.buffer.length)])
        text = f"({text} != 0)" if load.dtype == BOOL else text
        return text if reads is TRUE else f"({self._holds(reads)} ? {text} : 0)"

    def _holds(self, guard: Expr) -> str:
        tests = [self.value(*step) for step in guard_steps(guard)]
        return f"({' & '.join(tests)})" if tests[1:] else tests[0]

    def _sum(self, total: Sum, guard: Expr) -> Walk[str]:
        pairs = list(zip(total.operands, total.coefficients, strict=True))
        reach = abs(total.constant) + sum(_magnitude(term) * abs(scale) for term, scale in pairs)
        text = ""
        for term, scale in sorted(pairs, key=lambda pair: -pair[1]):
            widening = "(signed64)" if reach > _INT_LIMIT and c_type(term) == "int" else ""
            factor = f" * {abs(scale)}" if abs(scale) != 1 else ""
            value = yield self._value(term, guard)
            text += f" {'-' if scale < 0 else '+'} {widening}{value}{factor}"
        if total.constant:
            text += (
                f" {'-' if total.constant < 0 else '+'} {self.value(index.of(abs(total.constant)))}"
            )
        return f"({text.removeprefix(' +').strip()})"

    def _select(self, choice: Call, guard: Expr) -> Walk[str]:
        condition, sides = choice.operands[0], []
        test = yield self._value(condition, guard)
        for side, is_chosen, loads in select_sides(choice):
            if not adds_checks(side, condition) and all(map(is_inside, loads)):
                sides.append((yield self._value(side, guard)))
            elif isinstance(side, Load) and side.operands[0].is_movable:
                sides.append(self._load(side, guard))  # C's own conditional guards it
            else:
                sides.append((yield self._value(side, arithmetic.all_of([guard, is_chosen]))))
        return f"({test} ? {sides[0]} : {sides[1]})"

    def _checked(self, call: Call, guard: Expr) -> str:
        position, size, code = call.operands
        at = self._variable(self.value(position, guard), position)
        is_outside = self._variable(f"({at} < 0 || {at} >= {self.value(size, guard)})", TRUE)
        fails = is_outside if guard is TRUE else f"{self._holds(guard)} && {is_outside}"
        self.line(
            f"if ({fails}) report(failure, (int)site * {CODES_PER_STEP} + {self.value(code)});"
        )
        return f"({is_outside} ? 0 : {at})"

    def _call(self, call: Call, texts: list[str]) -> str:
        function, source = call.function, call.operands[0].dtype
        is_float = dtypes.is_float(source)
        match function:
            case "cast":
                return _converted(texts[0], source, call)
            case "bitcast":
                return self._reinterpreted(f"({C_TYPES[source]}){texts[0]}", call.dtype)
            case "not" | "neg":
                return f"({'!' if function == 'not' else '-'}{texts[0]})"
            case "min" | "max":
                first, last = map(self._variable, texts, call.operands)
                is_nan = f" || {first} != {first}" if is_float else ""
                order = "<" if function == "min" else ">"
                return f"({first} {order} {last}{is_nan} ? {first} : {last})"
        if function not in _SYMBOLS or (is_float and function == "rem"):
            suffix = self.dialect.single_suffix if source == "float32" else ""
            return (
                f"{_LIBRARY_NAMES.get(function, function)}{suffix}({', '.join(map(bare, texts))})"
            )
        if is_float or call.dtype == BOOL:
            return f"({f' {_SYMBOLS[function]} '.join(texts)})"
        return _on_integers(call, texts)


def _converted(text: str, source: str, call: Call) -> str:
    if source == "float16":
        return f"from_half({bare(text)})"
    if call.dtype == "float16":
        return f"to_half({bare(text)})"
    return f"({text} != 0)" if call.dtype == BOOL else f"(({c_type(call)}){text})"


def _on_integers(call: Call, texts: list[str]) -> str:
    result, symbol = c_type(call), f" {_SYMBOLS[call.function]} "
    if call.dtype == INDEX:
        if call.function == "mul" and result != "int":
            texts[0] = f"(signed64){texts[0]}"
        if result != "int" or all(c_type(operand) == "int" for operand in call.operands):
            return f"({symbol.join(texts)})"
    elif call.function in _WRAPPING:  # signed overflow is undefined, and unsigned wraps around
        unsigned = "unsigned64" if dtypes.byte_width(call.dtype) == 8 else "uint"
        texts = [f"({unsigned}){text}" for text in texts]
    return f"(({result})({symbol.join(texts)}))"


def bare(text: str) -> str:
    """Without its outermost parentheses. Text that starts with one is wrapped whole."""
    return text[1:-1] if text.startswith("(") else text
