"""Layout strings, such as NHWC, or NCHW8c, whose last axis holds blocks of 8 channels."""

import re
from collections.abc import Mapping

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.relay.registry import converts
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.loops.expr import Shape, Size

_AXIS = re.compile(r"([1-9][0-9]{0,8}(?=[a-z])|(?=[A-Z]))([A-Za-z])")


def standard_layout(rank: int, leading: str = "NC") -> str:
    """For this many spatial axes."""
    return leading + "DHW"[-rank:]


def _axes(layout: str, whole: str) -> dict[str, int]:
    """Each letter, with the size of its block or else 0."""
    found = _AXIS.findall(layout)
    axes = {letter: int(block or 0) for block, letter in found}
    is_clean = "".join(map("".join, found)) == layout and len(axes) == len(found)
    capitals = sorted(filter(str.isupper, axes))
    if not is_clean or capitals != sorted(whole) or not set("".join(axes).upper()) <= set(whole):
        raise Error(f"the layout {layout!r} is not an arrangement of the axes {whole}")
    return axes


def shape_in(layout: str, sizes: Mapping[str, Size]) -> Shape:
    """The shape of a tensor whose whole axes have these sizes."""
    axes = _axes(layout, "".join(sizes))
    return tuple(
        block or index.plain(sizes[letter] // axes.get(letter.lower(), 1))
        for letter, block in axes.items()
    )


@converts("layout_transform", keeps_types=True)
def _transform(build: Builder, data: Node, *, src_layout: str, dst_layout: str) -> Node:
    return relayout(build, data, src_layout, dst_layout)


def relayout(build: Builder, x: Node, source: str, target: str) -> Node:
    whole = "".join(dict.fromkeys(filter(str.isupper, target)))
    have, want = _axes(source, whole), _axes(target, whole)
    if len(have) != x.rank:
        raise Error(f"the layout {source} does not suit a tensor of {x.rank} axes")
    sizes = dict(zip(have, x.shape, strict=True))
    for letter in filter(str.islower, have):
        build.require_equal(sizes[letter], have[letter], f"the block sizes of {source},")

    def pieces(axes: Mapping[str, int]) -> list[str]:
        return [piece for letter in whole for piece in (letter, letter.lower()) if piece in axes]

    totals = {axis: index.product([sizes[axis], sizes.get(axis.lower(), 1)]) for axis in whole}
    for letter in filter(str.islower, want):
        need = f"its axis {letter.upper()} to be a multiple of {want[letter]}"
        build.require(index.equal(totals[letter.upper()] % want[letter], 0), need)
    x = build.transpose(x, map(list(have).index, pieces(have)))
    split = dict(zip(want, shape_in(target, totals), strict=True))
    x = build.reshape(x, (split[piece] for piece in pieces(want)))
    return build.transpose(x, map(pieces(want).index, want))
