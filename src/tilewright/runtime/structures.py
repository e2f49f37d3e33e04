"""How sequences and optionals cross into and out of generated code, which knows only tensors.

`TensorInfo.parts` names the tensors. A sequence is the elements of all its items in one vector,
and a table with a row for each item: its rank, and its sizes, filled up with ones. An optional is
a flag, and then its content, which is empty or zero if the flag is false.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.runtime.memory import Array
from tilewright.runtime.program import MOST_ITEM_RANK, TensorInfo


def flattened(values: Mapping[str, Any]) -> dict[str, Array]:
    """The items of a sequence `s` become `s[0]`, `s[1]` and so on. An empty optional is absent."""
    arrays: dict[str, Array] = {}
    for name, value in values.items():
        if isinstance(value, list) and value:
            arrays |= {f"{name}[{number}]": item for number, item in enumerate(value)}
        elif value is not None:
            arrays[name] = np.asarray(value)
    return arrays


def taken_apart(values: Sequence[Any], infos: Sequence[TensorInfo]) -> list[Any]:
    """An array for each of their `parts`."""
    return [part for pair in zip(values, infos, strict=True) for part in _parts(*pair)]


def _parts(value: Any, info: TensorInfo) -> list[Any]:
    flag = [np.array(value is not None)] if info.is_optional else []
    if info.is_sequence:
        items = value or []
        elements = [np.empty(0, dtypes.to_numpy(info.dtype)), *(item.ravel() for item in items)]
        return [*flag, np.concatenate(elements), _table([item.shape for item in items])]
    if value is None:
        shape = [size if isinstance(size, int) else 0 for size in info.shape]
        value = np.zeros(shape, dtypes.to_numpy(info.dtype))
    return [*flag, value]


def put_together(parts: Iterator[Array], info: TensorInfo) -> Any:
    is_present = next(parts) if info.is_optional else True
    content = _items(next(parts), next(parts)) if info.is_sequence else next(parts)
    return content if is_present else None


def _table(shapes: Sequence[Sequence[int]]) -> Array:
    table = np.ones((len(shapes), 1 + MOST_ITEM_RANK), np.int64)
    for row, shape in zip(table, shapes, strict=True):
        row[: 1 + len(shape)] = len(shape), *shape
    return table


def _items(elements: Array, table: Array) -> list[Array]:
    shapes = [sizes[:rank] for rank, *sizes in table.tolist()]
    pieces = np.split(elements, list(accumulate(map(math.prod, shapes))))
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=False)]
