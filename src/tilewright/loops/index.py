"""Index algebra.

Every index is kept as a `Sum` of terms, where a term is a variable, a product of terms, or an
opaque call such as a quotient. Products are multiplied out, so cancellation, strides and bounds
need no rewrite rules. Division rounds towards minus infinity, and a remainder has the sign of its
divisor, as in Python.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache

from tilewright.dtypes import BOOL, INDEX
from tilewright.loops.expr import Call, Const, Expr, Shape, Size, Sum, Var, serial_of

Terms = dict[Expr, int]

# Lowering asks the same questions in every copy of a loop's body. More entries would save little,
# and make work for the collector.
_remembered = lru_cache(maxsize=512)


def of(size: Size) -> Expr:
    return size if isinstance(size, Expr) else _constant(operator.index(size))


@_remembered
def _constant(value: int) -> Const:
    return Const(value, INDEX)


def plain(size: Size) -> Size:
    """A constant as a Python integer, which is how shapes hold it."""
    return int(size.value) if isinstance(size, Const) else size


def terms_of(value: Size) -> tuple[Terms, int]:
    """The terms with their coefficients, and the constant."""
    if isinstance(value, Sum):
        return dict(zip(value.operands, value.coefficients, strict=True)), value.constant
    if isinstance(value, Const):
        return {}, value.value
    return ({value: 1}, 0) if isinstance(value, Expr) else ({}, operator.index(value))


def from_terms(terms: Terms, constant: int = 0) -> Expr:
    ordered = sorted([term for term, scale in terms.items() if scale], key=serial_of)
    if not ordered:
        return _constant(constant)
    if len(ordered) == 1 and constant == 0 and terms[ordered[0]] == 1:
        return ordered[0]
    return Sum(tuple(ordered), tuple([terms[term] for term in ordered]), constant)


def combine(parts: Iterable[tuple[Size, int]], constant: int = 0) -> Expr:
    """The sum of each value times its integer weight."""
    terms: Terms = {}
    for value, weight in parts:
        # `terms_of`, written out, since lowering spends much of its time here.
        if type(value) is Sum:
            constant += value.constant * weight
            for term, coefficient in zip(value.operands, value.coefficients, strict=True):
                terms[term] = terms.get(term, 0) + coefficient * weight
        elif type(value) is Const:
            constant += value.value * weight
        elif isinstance(value, Expr):
            terms[value] = terms.get(value, 0) + weight
        else:
            constant += operator.index(value) * weight
    return _rejoin_quotients(terms, constant)


def total(values: Iterable[Size]) -> Expr:
    return combine((value, 1) for value in values)


@_remembered
def add(left: Size, right: Size) -> Expr:
    return combine(((left, 1), (right, 1)))


@_remembered
def subtract(left: Size, right: Size) -> Expr:
    return combine(((left, 1), (right, -1)))


@_remembered
def multiply(left: Size, right: Size) -> Expr:
    (left_terms, left_constant), (right_terms, right_constant) = terms_of(left), terms_of(right)
    terms = {term: scale * right_constant for term, scale in left_terms.items()}
    for right_term, right_scale in right_terms.items():
        terms[right_term] = terms.get(right_term, 0) + right_scale * left_constant
        for left_term, left_scale in left_terms.items():
            term = _monomial(factors_of(left_term) + factors_of(right_term))
            terms[term] = terms.get(term, 0) + left_scale * right_scale
    return from_terms(terms, left_constant * right_constant)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = plain(result * size)
    return result


# Each division looks into those of its dividend, so nested ones would take exponential time.
@_remembered
def floor_divide(dividend: Size, divisor: Size) -> Expr:
    quotient, rest, divisor = _long_division(of(dividend), of(divisor))
    if _is_remainder(rest, divisor):
        return quotient
    if coarse := _coarsen_division(rest, divisor):
        return add(quotient, floor_divide(coarse[0], coarse[1]))
    return add(quotient, _merged_quotient(rest, divisor))


@_remembered
def floor_modulo(dividend: Size, divisor: Size) -> Expr:
    _, rest, divisor = _long_division(of(dividend), of(divisor))
    if _is_remainder(rest, divisor):
        return rest
    if coarse := _coarsen_division(rest, divisor):
        units, unit_divisor, unit = coarse
        return combine([(floor_modulo(units, unit_divisor), unit), (rest, 1), (units, -unit)])
    if _is_call(rest, "mod") and divides(divisor, rest.operands[1]):
        return floor_modulo(rest.operands[0], divisor)
    return Call("mod", (rest, divisor), INDEX)


@_remembered
def ceil_divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return -(-dividend // divisor)
    if divides(divisor, dividend):
        return plain(floor_divide(dividend, divisor))
    return plain(floor_divide(dividend + divisor - 1, divisor))


def round_up(size: Size, step: int) -> Size:
    return product([ceil_divide(size, step), step])


def divides(divisor: Size, dividend: Size) -> bool:
    """Whether the division is known to leave nothing."""
    return _long_division(of(dividend), of(divisor))[1] is of(0)


@_remembered
def minimum(left: Size, right: Size) -> Expr:
    if is_nonnegative(subtract(right, left)):
        return of(left)
    return of(right) if is_nonnegative(subtract(left, right)) else _extreme("min", left, right)


def maximum(left: Size, right: Size) -> Expr:
    if is_nonnegative(subtract(left, right)):
        return of(left)
    return of(right) if is_nonnegative(subtract(right, left)) else _extreme("max", left, right)


@_remembered
def less(left: Size, right: Size) -> Expr:
    """`left < right`, normalised to `difference < 0`."""
    left, right = of(left), of(right)
    if left.high < right.low or left.low >= right.high:
        return Const(left.high < right.low, BOOL)
    difference = subtract(left, right)
    if is_nonnegative(difference):
        return Const(False, BOOL)
    if is_nonnegative(combine([(difference, -1)], -1)):
        return Const(True, BOOL)
    # 16 * block + lane < 64 does not depend on the lane, which spares vector code a mask.
    if coarse := _coarsen(difference, 0):
        return less(coarse[0], 0)
    return Call("lt", (difference, of(0)), BOOL)


@_remembered
def equal(left: Size, right: Size) -> Expr:
    difference = subtract(left, right)
    if isinstance(difference, Const) or difference.low > 0 or difference.high < 0:
        return Const(difference is of(0), BOOL)
    return Call("eq", (difference, of(0)), BOOL)


@_remembered
def is_nonnegative(value: Expr) -> bool:
    """Whether `value >= 0` is known, from constant bounds or from run-time extents."""
    if value.low >= 0 or value.high < 0:
        return value.low >= 0
    terms, constant = terms_of(value)
    least = [(_ceiling(term) if scale < 0 else term, scale) for term, scale in terms.items()]
    unchanged = all(bound is term for (bound, _), term in zip(least, terms, strict=True))
    return not unchanged and is_nonnegative(combine(least, constant))


@_remembered
def stride_of(value: Expr, variable: Var) -> Size | None:
    """How far `value` moves for each step of `variable`, or None if that is not uniform."""
    terms = terms_of(value)[0]
    if not any(variable in term.variables and term is not variable for term in terms):
        return terms.get(variable, 0)
    parts = []
    for term, scale in terms.items():
        if variable in term.variables:
            others = [factor for factor in factors_of(term) if factor is not variable]
            is_linear = len(others) == len(factors_of(term)) - 1
            if not is_linear or any(variable in factor.variables for factor in others):
                return None
            parts.append((_monomial(tuple(others)), scale))
    return plain(combine(parts))


def dense_strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(indices: Sequence[Size], shape: Shape) -> Expr:
    return total(map(multiply, indices, dense_strides(shape)))


def unravel(position: Size, shape: Shape) -> tuple[Expr, ...]:
    """The row-major coordinates of a position that lies within `shape`."""
    # The first axis that has a choice takes what is left, with no remainder to hide its range.
    first = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    coordinates = []
    for size in reversed(shape[first + 1 :]):
        divisor = 1 if size == 0 else size
        coordinates.append(floor_modulo(position, divisor))
        position = floor_divide(position, divisor)
    if first < len(shape):
        coordinates.append(of(position))
    return (*[of(0)] * first, *reversed(coordinates))


def reshaped(indices: Sequence[Size], shape: Shape, other: Shape) -> tuple[Expr, ...]:
    """The coordinates, under the `other` shape, of the element at `indices` in `shape`.

    Runs of axes that hold equally many elements map to each other, whatever their sizes.
    """
    coordinates: list[Expr] = []
    start = 0
    for stop in range(1, len(shape) + 1):
        count, done = product(shape[start:stop]), len(coordinates)
        ends = (end for end in range(done + 1, len(other) + 1) if product(other[done:end]) == count)
        if (end := next(ends, None)) is not None:
            coordinates += unravel(ravel(indices[start:stop], shape[start:stop]), other[done:end])
            start = stop
    rest = unravel(ravel(indices[start:], shape[start:]), other[len(coordinates) :])
    return (*coordinates, *rest)


def factors_of(term: Expr) -> tuple[Expr, ...]:
    return term.operands if _is_call(term, "mul") else (term,)


def bounds_of_call(function: str, operands: tuple[Expr, ...]) -> tuple[float, float]:
    first, last = operands[0], operands[-1]
    match function:
        case "mul" if all(factor.low >= 0 for factor in operands):
            highs = [factor.high for factor in operands]
            return math.prod(f.low for f in operands), 0 if 0 in highs else math.prod(highs)
        case "div" | "rem" if first.low >= 0 and last.low >= 0:
            return bounds_of_call("floordiv" if function == "div" else "mod", operands)
        case "floordiv" if isinstance(last, Const) and last.value > 0:
            low, high = (b if math.isinf(b) else b // last.value for b in (first.low, first.high))
            return low, high
        case "floordiv" if first.low >= 0 and last.low >= 0:
            return 0, first.high
        case "mod" if last.low >= 0:
            return 0, max(last.high - 1, 0)
        case "checked":
            return 0, max(operands[1].high - 1, 0)
        case "min":
            return min(first.low, last.low), min(first.high, last.high)
        case "max":
            return max(first.low, last.low), max(first.high, last.high)
        case "select":
            return min(operands[1].low, last.low), max(operands[1].high, last.high)
    return -math.inf, math.inf


def _is_call(value: Expr, function: str) -> bool:
    return isinstance(value, Call) and value.function == function


def _monomial(factors: tuple[Expr, ...]) -> Expr:
    if len(factors) <= 1:
        return factors[0] if factors else of(1)
    return Call("mul", tuple(sorted(factors, key=serial_of)), INDEX)


def _extreme(function: str, left: Size, right: Size) -> Expr:
    return Call(function, tuple(sorted((of(left), of(right)), key=serial_of)), INDEX)


@_remembered
def _ceiling(term: Expr) -> Expr:
    """An upper bound in terms of run-time sizes, or the term itself if there is none."""
    if term.high < math.inf:
        return term
    if isinstance(term, Var) and term.extent is not None:
        return add(term.extent, term.start - 1)
    if _is_call(term, "mod") and term.operands[1].low >= 0:
        return add(term.operands[1], -1)
    if _is_call(term, "floordiv") and isinstance(counter := term.operands[0], Var):
        divisor = term.operands[1]
        if counter.extent is not None and counter.start == 0 and divisor.low >= 0:
            if divides(divisor, counter.extent):
                return add(floor_divide(counter.extent, divisor), -1)
    if _is_call(term, "mul") and term.low >= 0:
        return of(
            product(_ceiling(f) if f.high == math.inf else int(f.high) for f in term.operands)
        )
    return term


def _is_remainder(value: Expr, divisor: Expr) -> bool:
    """Whether `value % divisor` is known to be `value`."""
    if value is of(0):
        return True  # even for a divisor that may be 0
    if divisor.high < 0:
        return divisor.high < value.low and value.high <= 0
    return value.low >= 0 and is_nonnegative(combine([(divisor, 1), (value, -1)], -1))


def _without_factors(term: Expr, unwanted: tuple[Expr, ...]) -> Expr | None:
    factors = list(factors_of(term))
    for factor in unwanted:
        position = next((i for i, other in enumerate(factors) if other is factor), None)
        if position is None:
            return None
        del factors[position]
    return _monomial(tuple(factors))


@_remembered
def _long_division(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr, Expr]:
    """Take out evident multiples: (q, rest, divisor) with dividend = q * divisor + rest."""
    terms, constant = terms_of(dividend)
    if isinstance(divisor, Const):
        size = divisor.value
        if size == 0:
            return of(0), dividend, divisor
        whole = {term: scale // size for term, scale in terms.items() if scale % size == 0}
        others = {term: scale for term, scale in terms.items() if term not in whole}
        rest = from_terms(others, constant)
        within_one_period = rest.high - rest.low < size and rest.low // size == rest.high // size
        carry = int(rest.low // size) if within_one_period else constant // size
        return from_terms(whole, carry), from_terms(others, constant - carry * size), divisor
    leading, leading_scale = max(terms_of(divisor)[0].items(), key=lambda t: len(factors_of(t[0])))
    multiples = []
    for term, scale in terms.items():
        cofactor = _without_factors(term, factors_of(leading))
        if cofactor is not None and scale % leading_scale == 0:
            multiples.append((cofactor, scale // leading_scale))
    quotient = combine(multiples)
    rest = subtract(dividend, multiply(quotient, divisor))
    if terms_of(rest)[0].keys() <= terms.keys():
        return quotient, rest, divisor
    return of(0), dividend, divisor


def _coarsen(value: Expr, multiple: int) -> tuple[Expr, int] | None:
    """Find a unit that divides `multiple`, such that `value // unit` needs no division."""
    terms, constant = terms_of(value)
    unit = multiple
    for scale in sorted(map(abs, terms.values()), reverse=True):
        unit = math.gcd(unit, scale)
        if unit == 1:
            break
        small = from_terms({t: s for t, s in terms.items() if s % unit}, constant)
        if small.high - small.low < unit and small.low // unit == small.high // unit:
            large = {t: s // unit for t, s in terms.items() if s % unit == 0}
            return from_terms(large, int(small.low // unit)), unit
    return None


def _coarsen_division(value: Expr, divisor: Expr) -> tuple[Expr, Expr, int] | None:
    """(16 * a + r) // 64 is a // 4 when r < 16. Gives a, 4 and 16."""
    terms, constant = terms_of(divisor)
    multiple = math.gcd(constant, *terms.values())
    if divisor.low < 0 or multiple <= 1 or not (coarse := _coarsen(value, multiple)):
        return None
    return coarse[0], floor_divide(divisor, coarse[1]), coarse[1]


def _merged_quotient(value: Expr, divisor: Expr) -> Expr:
    """Keep one spelling for nested divisions, so that equal indices stay identical."""
    if divisor.low >= 0:
        # (x % (a * b)) // a -> (x // a) % b
        if _is_call(value, "mod") and value.low >= 0 and divides(divisor, value.operands[1]):
            dividend, period = value.operands
            return floor_modulo(floor_divide(dividend, divisor), floor_divide(period, divisor))
        # (y + x // a) // b -> (y * a + x) // (a * b)
        for term, scale in terms_of(value)[0].items():
            if scale == 1 and _is_call(term, "floordiv") and term.operands[1].low >= 0:
                inner, step = term.operands
                if step.low > 0 or value is term:
                    widened = add(multiply(subtract(value, term), step), inner)
                    return floor_divide(widened, multiply(step, divisor))
    return Call("floordiv", (value, divisor), INDEX)


def _rejoin_quotients(terms: Terms, constant: int) -> Expr:
    """n * (x // n) + x % n -> x, which undoes a fusion or a reshape."""
    if len(terms) > 1:
        for term, scale in terms.items():
            if scale and type(term) is Call and term.function in ("mod", "mul"):
                for partners, whole, joined in _rejoinings(term, scale):
                    if partners.items() <= terms.items():
                        others = from_terms({**terms, term: 0}, constant)
                        return combine([(others, 1), (whole, -1), (joined, 1)])
    return from_terms(terms, constant)


@_remembered
def _rejoinings(term: Expr, scale: int) -> list[tuple[Terms, Expr, Expr]]:
    """For each remainder in a term: the quotient's terms, their sum, and what both add up to."""
    found = []
    for remainder in factors_of(term):
        if _is_call(remainder, "mod"):
            dividend, divisor = remainder.operands
            cofactor = _without_factors(term, (remainder,))
            assert cofactor is not None
            weight = multiply(cofactor, scale)
            whole = multiply(multiply(floor_divide(dividend, divisor), divisor), weight)
            if partners := terms_of(whole)[0]:
                found.append((partners, whole, multiply(dividend, weight)))
    return found
