"""NumPy's broadcasting."""

from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.loops.expr import Shape, Size


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True):
        distinct = {size for size in sizes if size != 1}
        if len(distinct) > 1:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise Error(f"the shapes {listed} do not broadcast together")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def broadcast_indices(shape: Shape, indices: Sequence[Size]) -> list[Size]:
    """Where a tensor of `shape` is read for a position in a larger, broadcast shape."""
    trailing = indices[len(indices) - len(shape) :]
    return [0 if size == 1 else position for size, position in zip(shape, trailing, strict=True)]
