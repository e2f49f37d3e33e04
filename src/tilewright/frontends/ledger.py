"""What a graph under construction knows, requires and guesses of its run-time sizes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from textwrap import shorten

from tilewright.dtypes import INDEX
from tilewright.errors import Error
from tilewright.graph.ir import Definition, Graph, Node, Requirement, labelled
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Expr, Shape, Size, Var
from tilewright.loops.rewrite import is_select, rebuild, substitute

_USUAL_SIZE = 128  # only to tell the formulas that tend to give 1 from those that do not
_MOST_LABEL_LENGTH = 80
# A layer's size may mention the last one's several times, so formulas can grow exponentially.
_LONGEST_FORMULA = 32


class NeedsSpecialising(Error):
    """A node that cannot be converted until the values of `inputs`, or the `sizes`, are known."""

    def __init__(self, message: str, inputs: Iterable[str] = (), sizes: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.inputs, self.sizes = frozenset(inputs), frozenset(sizes)


class Undecided(NeedsSpecialising):
    """A node that must be converted once for each outcome of a condition."""

    def __init__(self, message: str, condition: Expr, sizes: Iterable[str]) -> None:
        super().__init__(message, sizes=sizes)
        self.condition = condition


@dataclass
class Scope:
    """What the main graph, or one inside it, has gathered beside its nodes."""

    requirements: dict[Expr, Requirement] = field(default_factory=dict)
    definitions: list[Definition] = field(default_factory=list)
    effects: list[Node] = field(default_factory=list)
    sizes_read: dict[Node, Shape] = field(default_factory=dict)
    premise: Expr = arithmetic.TRUE  # under which it runs
    iteration: Node | None = None  # in the body of a loop
    # For a size, those that are known to be equal to it or else 1.
    covered: dict[Size, frozenset[Size]] = field(default_factory=dict)
    named: dict[str, Var] = field(default_factory=dict)  # what each of the model's names is here
    abbreviations: dict[Expr, Var] = field(default_factory=dict)

    def owns(self, size: Size) -> bool:
        """Whether the size means nothing outside."""
        return any(definition.size in index.of(size).variables for definition in self.definitions)

    def absorb(self, inner: "Scope") -> None:
        self.requirements |= inner.requirements
        self.definitions += inner.definitions
        self.effects += inner.effects
        self.sizes_read |= inner.sizes_read
        self.covered |= inner.covered
        self.abbreviations |= inner.abbreviations

    def graph(self, inputs: Iterable[Node], outputs: Mapping[str, Node]) -> Graph:
        requirements = tuple(self.requirements.values())
        definitions, effects = tuple(self.definitions), tuple(self.effects)
        return Graph(tuple(inputs), outputs, {}, requirements, definitions, effects)


class Ledger:
    def __init__(self, sizes: Mapping[Var, str], may_guess: bool) -> None:
        """`sizes` are the inputs' open ones. A graph that `may_guess` serves the usual runs."""
        self.sizes, self.labels = dict(sizes), dict(sizes)
        self.derived: dict[Var, Size] = {}
        self.scopes = [Scope(named={label: size for size, label in sizes.items()})]
        self.has_guessed, self._may_guess = False, may_guess
        self._definitions: dict[Var, Definition] = {}
        self._unnamed: set[Var] = set()
        self._numbers = itertools.count()
        self.name = ""  # of the node that is being converted

    @contextmanager
    def scope(self, premise: Expr = arithmetic.TRUE) -> Iterator[Scope]:
        self.scopes.append(Scope(premise=premise))
        try:
            yield self.scopes[-1]
        finally:
            self.scopes.pop()

    # Naming

    def text(self, size: Size) -> str:
        return str(labelled(size, self.labels))

    def name_sizes(self, name: str, shape: Shape) -> None:
        """A new size is called after the first of the model's tensors that has it."""
        for axis, size in enumerate(shape):
            if isinstance(size, Var) and size in self._unnamed:
                self._unnamed.remove(size)
                self.labels[size] = f"{name}[{axis}]"

    def given_size(self, label: str) -> Var:
        """A size that each run is given, though no input of the user's has it."""
        size = Var(f"given_{len(self.sizes)}")
        self.sizes[size] = self.labels[size] = label
        return size

    def define(self, value: Size, source: Node | None = None, least: int = 0) -> Var:
        """A variable for an element of `source`, or a formula. The caller vouches for `least`."""
        size = Var(f"size_{next(self._numbers)}", start=least)
        definition = self._definitions[size] = Definition(size, value, source)
        if source or self.comes_from_data(value):
            self.scopes[-1].definitions.append(definition)
        else:
            # Memory is also planned for a branch's other side, whose requirements may not hold.
            self.derived[size] = index.plain(index.maximum(value, least))
        label = f"{source.name or self.name}[{value}]" if source else self.text(value)
        self.labels[size] = shorten(label, _MOST_LABEL_LENGTH)
        self._unnamed.add(size)
        return size

    def abbreviation(self, formula: Expr, least: int = 0) -> Var:
        """The one variable that stands for it. The caller vouches for `least`."""
        for scope in self.scopes:
            if formula in scope.abbreviations:
                return scope.abbreviations[formula]
        size = self.define(formula, least=int(max(formula.low, least)))
        return self.scopes[-1].abbreviations.setdefault(formula, size)

    def shortened(self, size: Size, least: int = 0) -> Size:
        """A long formula gives way to a variable, about which the index algebra knows less."""
        is_long = isinstance(size, Expr) and size.dtype == INDEX and _is_long(size)
        return self.abbreviation(index.of(size), least) if is_long else size

    def comes_from_data(self, size: Size) -> bool:
        return any(v not in self.sizes and v not in self.derived for v in index.of(size).variables)

    def origins(self, sizes: Iterable[Size]) -> tuple[set[Var], list[Node]]:
        """The inputs' sizes, and the tensors, that these are computed from."""
        seen: set[Var] = set()
        sources: list[Node] = []
        pending = list(sizes)
        while pending:
            for variable in index.of(pending.pop()).variables - seen:
                seen.add(variable)
                if definition := self._definitions.get(variable):
                    pending.append(definition.value)
                    sources += filter(None, [definition.source])
        return seen & self.sizes.keys(), sources

    # Conditions

    def holds(self, condition: Expr) -> bool:
        return condition is arithmetic.TRUE or any(
            condition is scope.premise or condition in scope.requirements for scope in self.scopes
        )

    def require(self, condition: Expr | bool, need: str) -> None:
        """Refuse now if the condition is false, or else have each run check it."""
        condition = arithmetic.expression(condition)
        if self.holds(arithmetic.logical_not(condition)):
            raise Error(f"it needs {need}")
        if not self.holds(condition):
            message = f"Node {self.name!r} needs {need}."
            self.scopes[-1].requirements[condition] = Requirement(condition, message)

    def require_equal(self, first: Size, second: Size, subject: str = "the sizes") -> None:
        if not self.are_equal(first, second):
            need = f"{subject} {self.text(first)} and {self.text(second)} to be equal"
            self.require(index.equal(first, second), need)
            self._cover(first, second)
            self._cover(second, first)

    def natural(self, size: Size, role: str) -> Size:
        """A size that must not be negative."""
        self.require(index.of(size) >= 0, f"its {role}, {self.text(size)}, to be at least 0")
        if index.of(size).low < 0 and self.comes_from_data(size):
            return self.define(size)  # tells the index algebra its sign
        return index.plain(size)

    def guesses(self, condition: Expr, need: str) -> bool:
        """Whether the caller may count on a condition that usually holds, and makes code faster.

        A run that breaks it goes to a second program, for which this gives False.
        """
        if self.holds(condition):
            return True
        if not self._may_guess or self.holds(arithmetic.logical_not(condition)):
            return False
        self.has_guessed = True
        self.require(condition, need)
        return True

    def size_named(self, label: str, size: Var) -> Var:
        """For a size that the model calls `label`: the first that was so called in this scope."""
        known = (scope.named[label] for scope in self.scopes if label in scope.named)
        first = self.scopes[-1].named[label] = next(known, size)
        need = f"the sizes that are called {label!r} to be equal"
        return first if first is not size and self.guesses(index.equal(size, first), need) else size

    def decide(self, condition: Expr) -> bool:
        """Whether a condition holds. If only a run can tell, the node is converted for both."""
        for outcome, spelling in ((True, condition), (False, arithmetic.logical_not(condition))):
            if self.holds(spelling):
                return outcome
        message = f"whether {self.text(condition)} must be known when compiling"
        raise Undecided(message, condition, map(self.text, self.origins([condition])[0]))

    def settled(self, size: Size) -> Size:
        """The size, with each choice in it decided."""
        value = index.of(size)
        if is_select(value):
            return self.settled(value.operands[1 if self.decide(value.operands[0]) else 2])
        return index.plain(rebuild(value, [index.of(self.settled(x)) for x in value.operands]))

    # Broadcasting

    def are_equal(self, first: Size, second: Size) -> bool:
        return bool(first == second) or (
            first in self._covered(second) and second in self._covered(first)
        )

    def common_size(self, sizes: Sequence[Size], is_guessable: bool = True) -> Size:
        """What sizes broadcast to. Of equal ones, a constant is kept, or else the first."""
        others = [size for size in dict.fromkeys(sizes) if not self.are_equal(size, 1)]
        others.sort(key=lambda size: not isinstance(size, int))
        if len(others) < 2:
            return others[0] if others else 1
        if is_guessable:
            others = self._after_guessing(others)
        widest = [s for s in others if isinstance(s, int) or self._covered(s).issuperset(others)]
        common = widest[0] if widest else self._first_other_than_one(others)
        listed = " and ".join(map(self.text, others))
        for size in others:
            if size not in self._covered(common):
                fits = index.equal(size, common) | index.equal(size, 1)
                self.require(fits, f"the sizes {listed} to broadcast")
                self._cover(common, size)
        return common

    def _after_guessing(self, sizes: Sequence[Size]) -> list[Size]:
        """Those that are left, once each is taken to be either 1 or the same as the others."""
        leader = next((size for size in sizes if not _tends_to_be_one(size)), sizes[0])
        left = [leader]
        for size in (size for size in sizes if size is not leader):
            twin = 1 if _tends_to_be_one(size) and not _tends_to_be_one(leader) else leader
            need = f"the sizes {self.text(size)} and {self.text(twin)} to be equal"
            if self.are_equal(size, twin) or self.guesses(index.equal(size, twin), need):
                self.require_equal(size, twin)
            else:
                left.append(size)
        return left

    def _first_other_than_one(self, sizes: Sequence[Size]) -> Var:
        """A variable, since formulas would double in length with each broadcast."""
        *others, formula = sorted(map(index.of, sizes), key=lambda size: size.serial)
        for size in others:
            formula = arithmetic.select(index.equal(size, 1), formula, size)
        known = (size for size in self.derived if self._definitions[size].value is formula)
        if (common := next(known, None)) is None:
            common = self.define(formula)
            self.labels[common] = shorten(" or ".join(map(self.text, sizes)), _MOST_LABEL_LENGTH)
        return common

    def _covered(self, size: Size) -> frozenset[Size]:
        found = (scope.covered[size] for scope in reversed(self.scopes) if size in scope.covered)
        return next(found, frozenset([size]))

    def _cover(self, size: Size, other: Size) -> None:
        self.scopes[-1].covered[size] = self._covered(size) | self._covered(other)


def _is_long(formula: Expr) -> bool:
    """When written out."""
    parts = [formula]
    for part in itertools.islice(parts, _LONGEST_FORMULA):
        parts += part.operands
    return len(parts) > _LONGEST_FORMULA


def _tends_to_be_one(size: Size) -> bool:
    value = index.of(size)
    return substitute(value, dict.fromkeys(value.variables, _USUAL_SIZE)) is index.of(1)
