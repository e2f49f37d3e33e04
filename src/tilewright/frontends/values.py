"""What a name in a model may stand for, beside a tensor. Graphs hold only its parts."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.sequences import Listed, Packed, packed
from tilewright.graph.ir import Node
from tilewright.graph.sizes import size_values, tensor_of_sizes
from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Size
from tilewright.loops.rewrite import is_select
from tilewright.operators import movement

# What can leave a branch or a loop. None is an optional that is empty.
Option: TypeAlias = Node | Packed | None
# All that a value may turn out to be: a sample of each kind.
Form: TypeAlias = tuple[Option, ...]


@dataclass(frozen=True, eq=False)
class OneOf:
    """A value whose kind only a run tells: a tensor of varying rank, or an optional.

    The options that are not chosen exist too, and hold zeros.
    """

    choice: Size  # nested selections, which end in positions among the options
    options: Form


Plain: TypeAlias = Option | Listed
Value: TypeAlias = Plain | OneOf


def resolved(build: Builder, value: Value) -> Plain:
    """This may raise `Undecided`, which `branches.for_each_outcome` answers."""
    return value.options[build.fixed(value.choice, "kind")] if isinstance(value, OneOf) else value


def carried(build: Builder, value: Value) -> OneOf:
    """In the form in which a value crosses into or out of a graph."""
    if isinstance(value, OneOf):
        return value
    return OneOf(0, (packed(build, value) if isinstance(value, Listed) else value,))


def described(build: Builder, value: Value) -> str:
    match value:
        case Node():
            return f"{value.dtype}[{', '.join(map(build.text, value.shape))}]"
        case OneOf():
            return " or ".join(described(build, option) for option in value.options)
    return "nothing" if value is None else f"a sequence of {value.dtype}"


def common_form(build: Builder, options: Iterable[Option], subject: str) -> Form:
    samples: dict[Hashable, Option] = {}
    for option in options:
        sample = samples.setdefault(_kind(option), option)
        if isinstance(sample, Packed) and isinstance(option, Packed):
            samples[_kind(option)] = sample.admitting(option.patterns)
    form = tuple(samples.values())
    if len({(type(sample), sample.dtype) for sample in form if sample}) > 1:
        listed = " and ".join(described(build, sample) for sample in form if sample)
        raise Error(f"{subject} must agree in their types, but have the types and ranks {listed}")
    return form


def outline(form: Form) -> list[object]:
    """What a graph that takes a value of this form may count on."""
    return [(_kind(sample), isinstance(sample, Packed) and sample.patterns) for sample in form]


def taken_apart(build: Builder, value: OneOf, form: Form) -> list[Node]:
    """The tensors of each kind in the form, and last which kind the value has."""
    own, kinds = {_kind(option): option for option in value.options}, list(map(_kind, form))
    nodes: list[Node] = []
    for kind, sample in zip(kinds, form, strict=True):
        nodes += _parts(own[kind]) if kind in own else (_blank(build, x) for x in _parts(sample))
    if len(form) > 1:
        choice = renumbered(value.choice, [kinds.index(kind) for kind in own])
        nodes.append(tensor_of_sizes((choice,), (), "int64", build.name))
    return nodes


def put_together(build: Builder, nodes: Iterator[Node], form: Form) -> Value:
    options = tuple(_with_parts(sample, nodes) for sample in form)
    if len(form) == 1:
        return options[0]
    if known := size_values(last := next(nodes)):
        return OneOf(known[0], options)
    return OneOf(choice_by(build.read_sizes(last)[0], len(form)), options)


def choice_by(position: Size, count: int) -> Size:
    return arithmetic.choose(index.of(position), range(count))


def renumbered(choice: Size, numbers: Sequence[int]) -> Size:
    if is_select(value := index.of(choice)):
        condition, *sides = value.operands
        return index.plain(arithmetic.select(condition, *(renumbered(s, numbers) for s in sides)))
    return numbers[int(value.low)]


def _kind(option: Option) -> Hashable:
    return option and (option.dtype, option.rank if isinstance(option, Node) else "sequence")


def _parts(option: Option) -> list[Node]:
    if isinstance(option, Packed):
        return [option.elements, option.shapes]
    return [] if option is None else [option]


def _with_parts(sample: Option, nodes: Iterator[Node]) -> Option:
    if isinstance(sample, Packed):
        return replace(sample, elements=next(nodes), shapes=next(nodes))
    return sample and next(nodes)


def _blank(build: Builder, sample: Node) -> Node:
    """Zeros with those of the sample's sizes that are valid anywhere, so that they stay known."""
    shape = tuple(
        0 if build.comes_from_data(size) or index.of(size).low < 0 else size
        for size in sample.shape
    )
    return build(movement.broadcast, build.scalar(0, sample.dtype), shape=shape)
