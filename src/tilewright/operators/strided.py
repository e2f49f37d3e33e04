"""Operators that read a tensor along lines that no slice can describe."""

from tilewright.loops.expr import Size
from tilewright.operators.operator import Kind, operator
from tilewright.tensors.tensor import Tensor, compute


@operator(Kind.SELECTION)
def diagonal(x: Tensor, *, sources: tuple[int, ...]) -> Tensor:
    """Axis i of `x` follows axis `sources[i]` of the result. Those that share one have one size."""
    shape = [x.shape[sources.index(axis)] for axis in range(len(set(sources)))]
    return compute(shape, lambda *i: x[[i[source] for source in sources]], "diagonal")


@operator(Kind.SELECTION)
def frames(x: Tensor, *, count: Size, length: Size, step: int) -> Tensor:
    """Cuts the second axis into `count` stretches, which may overlap and must all exist."""
    shape = (x.shape[0], count, length, *x.shape[2:])
    return compute(shape, lambda *i: x[(i[0], i[1] * step + i[2], *i[3:])], "frames")
