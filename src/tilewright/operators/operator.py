"""What an operator is, and the traits that passes read in place of its name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tilewright.errors import Error
from tilewright.loops import index
from tilewright.loops.expr import Expr, Shape, Size
from tilewright.tensors.broadcasting import broadcast_indices
from tilewright.tensors.tensor import Tensor

Attributes = Mapping[str, Any]
Formula = Callable[..., Tensor]


class Kind(Enum):
    """How an operator reads its inputs, which decides what it can be fused with."""

    SOURCE = auto()  # an input or a constant
    ELEMENTWISE = auto()  # the same position of each input, with broadcasting
    VIEW = auto()  # the same memory under another shape
    MOVEMENT = auto()  # one element of its one input, and no arithmetic
    SELECTION = auto()  # one element, from a place that takes work to find
    ANCHOR = auto()  # many elements; it brings the loops that a kernel is built around
    ROUTINE = auto()  # anything: it is written as loops, and is a kernel by itself
    CONTROL = auto()  # it runs graphs of its own, or is one of the results of that


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    kind: Kind
    formula: Formula
    # Attributes that name axes, and attributes with one entry for each axis. An operator that
    # lists them can be moved to another layout.
    axis_attributes: tuple[str, ...] = ()
    per_axis_attributes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return self.name


def operator(
    kind: Kind, *, axes: tuple[str, ...] = (), per_axis: tuple[str, ...] = ()
) -> Callable[[Formula], Operator]:
    """Make an operator of a formula. Tensors are its positional arguments, attributes keywords."""
    return lambda formula: Operator(formula.__name__.rstrip("_"), kind, formula, axes, per_axis)


def broadcast_load(tensor: Tensor, indices: Sequence[Size]) -> Expr:
    return tensor[broadcast_indices(tensor.shape, indices)]


def require_same_type(*tensors: Tensor) -> None:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise Error(f"its inputs must have one type, not {' and '.join(t.dtype for t in tensors)}")


def total_type(left: Tensor, right: Tensor, total: str) -> str:
    """The type in which a product is summed."""
    if not total:
        require_same_type(left, right)
    return total or left.dtype


def replace_at(values: Sequence[Size], axis: int, *new: Size) -> Shape:
    return tuple(map(index.plain, (*values[:axis], *new, *values[axis + 1 :])))
