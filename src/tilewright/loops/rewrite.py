"""Walking and rebuilding expressions. Shared subexpressions are visited once."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Buffer, Call, Const, Expr, Load, Size, Sum, Var
from tilewright.loops.walks import Walk, walked

Rewrite = Callable[[Expr], Expr]

_buffers = operator.attrgetter("buffers")


def rebuild(value: Expr, operands: Sequence[Expr]) -> Expr:
    match value:
        case Sum():
            return index.combine(zip(operands, value.coefficients, strict=True), value.constant)
        case Load():
            return Load(value.buffer, tuple(operands))
        case Call():
            return arithmetic.rebuild_call(value, operands)
    return value


def rewriter(
    rule: Rewrite,
    is_affected: Callable[[Expr], object] = lambda _: True,
    known: Mapping[Expr, Expr] | None = None,
    repeats: bool = False,
) -> Rewrite:
    """A function that applies `rule` to each affected node of an expression, operands first.

    If it `repeats`, what the rule gives is rewritten in turn.
    """
    return _Rewriter(rule, is_affected, dict(known or {}), repeats).rewrite


@dataclass(slots=True)
class _Rewriter:
    """Not a closure, which would refer to itself, and keep `done` until the next collection."""

    rule: Rewrite | None
    is_affected: Callable[[Expr], object]
    done: dict[Expr, Expr]
    repeats: bool = False

    def rewrite(self, value: Expr) -> Expr:
        result = self.done.get(value) if self.is_affected(value) else value
        return walked(self._visit(value)) if result is None else result

    def _visit(self, value: Expr) -> Walk[Expr]:
        done, is_affected = self.done, self.is_affected
        operands: list[Expr] = []
        for operand in value.operands:
            if (new := done.get(operand) if is_affected(operand) else operand) is None:
                new = yield self._visit(operand)
            if not operands and type(new) is Const and is_select(value):
                side = value.operands[1 if new.value else 2]
                if (result := done.get(side) if is_affected(side) else side) is None:
                    result = yield self._visit(side)
                return done.setdefault(value, result)
            operands.append(new)
        is_same = all(map(operator.is_, operands, value.operands))
        result = value if is_same else rebuild(value, operands)
        # A load that is all that remains of an expression has had its turn already.
        if self.rule and (isinstance(value, Load) or not isinstance(result, Load)):
            before, result = result, self.rule(result)
            if self.repeats and result is not before and is_affected(result):
                result = done[result] if result in done else (yield self._visit(result))
        return done.setdefault(value, result)


def substitution(values: Mapping[Var, Size]) -> Rewrite:
    """A function that replaces variables, all at once."""
    replacements: dict[Expr, Expr] = {key: index.of(value) for key, value in values.items()}
    spares = frozenset(replacements).isdisjoint
    return _Rewriter(None, lambda value: not spares(value.variables), replacements).rewrite


def substitute(value: Expr, values: Mapping[Var, Size]) -> Expr:
    return substitution(values)(value)


def load_rewriter(rule: Callable[[Load], Expr], repeats: bool = False) -> Rewrite:
    return rewriter(
        lambda value: rule(value) if isinstance(value, Load) else value,
        _buffers,
        repeats=repeats,
    )


def redirection(buffers: Mapping[Buffer, Buffer]) -> Rewrite:
    """A function that reads other buffers in place of some."""
    return load_rewriter(lambda load: Load(buffers.get(load.buffer, load.buffer), load.operands))


def is_select(value: Expr) -> bool:
    return isinstance(value, Call) and value.function == "select"


def subexpressions(
    root: Expr, is_wanted: Callable[[Expr], object] = lambda _: True
) -> Iterator[Expr]:
    """The root, and whatever is reached from it through operands that are wanted."""
    seen, pending = {root}, [root]
    while pending:
        value = pending.pop()
        yield value
        for operand in reversed(value.operands):
            if operand not in seen and is_wanted(operand):
                seen.add(operand)
                pending.append(operand)


def loads_in(root: Expr) -> list[Load]:
    reading = subexpressions(root, _buffers)
    return [value for value in reading if isinstance(value, Load)]


def guarded_loads(root: Expr) -> Iterator[tuple[Load, Expr]]:
    """Each load, with the condition under which it happens."""
    seen = set()
    pending: list[tuple[Expr, Expr]] = [(root, arithmetic.TRUE)]
    while pending:
        value, guard = pending.pop()
        if not value.buffers or (value, guard) in seen:
            continue
        seen.add((value, guard))
        if isinstance(value, Load):
            yield value, guard
        if is_select(value):
            pending.append((value.operands[0], guard))
            for side, test, loads in select_sides(value):
                pending.append((side, arithmetic.all_of([guard, test]) if loads else guard))
        else:
            pending.extend((operand, guard) for operand in value.operands)


def adds_checks(side: Expr, condition: Expr) -> bool:
    """Whether a side of a select can fail in a way that its condition, always computed, cannot."""
    seen: set[Expr] = set()
    pending = [condition]
    while pending:
        if (value := pending.pop()).may_fail and value not in seen:
            seen.add(value)
            pending += value.operands[:1] if is_select(value) else value.operands
    pending = [side]
    while pending:
        if (value := pending.pop()).may_fail and value not in seen:
            if isinstance(value, Call) and value.function == "checked":
                return True
            seen.add(value)
            pending += value.operands
    return False


def select_sides(choice: Expr) -> Iterator[tuple[Expr, Expr, list[Load]]]:
    """Each side of a select, when it is chosen, and the loads that it adds to the condition's."""
    condition, when_true, when_false = choice.operands
    made_anyway = set(loads_in(condition)) if condition.buffers else set()
    for side, test in ((when_true, condition), (when_false, arithmetic.logical_not(condition))):
        yield side, test, [load for load in loads_in(side) if load not in made_anyway]


def guard_steps(guard: Expr) -> list[tuple[Expr, Expr]]:
    """A guard's tests in order, each with the guard before it, under which it may read memory."""
    steps = []
    while not guard.is_movable and isinstance(guard, Call) and guard.function == "and":
        guard, test = guard.operands
        steps.append((test, guard))
    return [(guard, arithmetic.TRUE), *reversed(steps)]


def is_inside(element: Load) -> bool:
    """Whether an element is known to exist."""
    return all(map(_is_below, element.operands, element.buffer.shape))


def _is_below(position: Expr, length: Size) -> bool:
    if not position.is_movable or position.low < 0:
        return False
    return (
        position.high < length
        if isinstance(length, int)
        else index.less(position, length) is arithmetic.TRUE
    )
