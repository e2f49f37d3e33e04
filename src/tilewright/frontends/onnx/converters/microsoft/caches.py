"""The caches of keys and values in ONNX Runtime's decoders, where sequences differ in length."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.control import row_at
from tilewright.frontends.onnx.converters.elementwise import cast
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.microsoft.rotary import whole_numbers
from tilewright.graph.ir import Node
from tilewright.graph.sizes import size_tensor
from tilewright.loops import index
from tilewright.loops.expr import Size
from tilewright.operators.attention import in_range, update_cache
from tilewright.operators.elementwise import (
    add,
    divide,
    equal,
    floor_modulo,
    maximum,
    minimum,
    multiply,
    negate,
    subtract,
    where,
)
from tilewright.operators.operator import replace_at
from tilewright.operators.quantisation import quantise, unpack_codes

_NIBBLE_ZERO = 8


def per_sequence(build: Builder, x: Node, batch: Size, role: str) -> Node:
    build.require_equal(x.size, batch, f"the number of its {role} and the batch size,")
    return whole_numbers(build, build.reshape(x, (batch,)), role)


@dataclass(frozen=True)
class Step:
    """Where one call's tokens lie in each sequence. Each run checks that they fit."""

    total: Size  # no sequence is longer
    lengths: Node  # after the call
    starts: Node  # the position of the first query
    stops: Node  # the end of the rows that are written, which may include padding
    is_first: Node  # whether the call brings whole prompts, which are padded at their ends

    @classmethod
    def of(
        cls, build: Builder, count: Size, lasts: Node, total: Node, counts: Node | None = None
    ) -> Step:
        """Of `count` tokens, of which `counts` are not padding, after which `lasts` are last."""
        (longest,) = build.values(build.reshape(total, ()), "total length")
        longest = build.natural(longest, "total length")
        lengths = build(add, build(in_range, lasts, size=longest), 1)
        if counts is not None:
            starts = build(subtract, lengths, build(in_range, counts, size=count + 1))
            starts = build(in_range, starts, size=longest + 1)
            return cls(longest, lengths, starts, lengths, build.scalar(False, "bool"))
        is_first = build(equal, size_tensor(longest), size_tensor(count))
        starts = build(where, is_first, 0, build(subtract, lengths, size_tensor(count)))
        starts = build(in_range, starts, size=longest + 1)
        return cls(longest, lengths, starts, build(add, starts, size_tensor(count)), is_first)


@dataclass(frozen=True)
class Update:
    present: Node
    visible: Node  # the rows that the queries choose among
    first: Node  # the position in each sequence of the first of those


def _fitted(build: Builder, past: Node | None, new: Node) -> Node:
    if past is None:
        return take(build, new, 2, 0, 0)
    return build.assume_shape(past, (*new.shape[:2], *past.shape[2:3], new.shape[3]))


def appended(build: Builder, past: Node | None, new: Node, step: Step) -> Update:
    """The past may hold just its rows, or be a buffer with room for more."""
    past = _fitted(build, past, new)
    # A layer that brings no keys reads the cache of another, which has this step's already.
    kept = step.lengths if new.shape[2] == 0 else step.starts
    kept = build(in_range, kept, size=past.shape[2] + 1)
    length = index.plain(index.maximum(past.shape[2], step.total))
    present = build(update_cache, past, new, kept, step.stops, length=length)
    return Update(present, take(build, present, 2, 0, step.total), build.scalar(0, "int64"))


def slid(build: Builder, past: Node | None, new: Node, step: Step, window: int) -> Update:
    """The cache keeps its length. When it is full, it drops all rows that the window has left."""
    if past is None or window < 1:
        raise Error("its sliding cache needs a past and a positive local_window_size")
    past = _fitted(build, past, new)
    capacity = past.shape[2]
    need = f"a cache of at least {window} rows, its window, even for the first step"
    build.require(index.of(capacity) >= window, need)

    def dropped(lengths: Node) -> Node:
        excess = build(maximum, build(subtract, lengths, size_tensor(capacity)), 0)
        stride = size_tensor(capacity - window + 1)
        return build(add, excess, build(floor_modulo, build(negate, excess), stride))

    kept = step.lengths if new.shape[2] == 0 else step.starts
    before, after = dropped(kept), dropped(step.lengths)
    bounds = (build(subtract, x, before) for x in (kept, step.stops))
    visible = build(update_cache, past, new, *bounds, length=index.plain(capacity + new.shape[2]))
    bounds = (build(subtract, x, after) for x in (before, step.lengths))
    return Update(build(update_cache, past, visible, *bounds, length=capacity), visible, before)


@dataclass(frozen=True)
class Coding:
    """How a cache holds its numbers: as they are, or as signed codes of 8 or 4 bits."""

    scale: Node | None = None
    bits: int = 8

    @classmethod
    def of(cls, build: Builder, kind: str, bits: int, scale: Node | None, x: Node) -> Coding:
        if kind == "NONE":
            return cls()
        if kind not in ("PER_TENSOR", "PER_CHANNEL") or bits not in (4, 8) or scale is None:
            raise Error("its quantised cache needs 4 or 8 bits, and scales per tensor or channel")
        shape = () if kind == "PER_TENSOR" else (x.shape[1], 1, x.shape[3])
        build.require_equal(scale.size, index.plain(index.product(shape)), "the numbers of scales,")
        return cls(build.reshape(scale, shape), bits)

    def encoded(self, build: Builder, x: Node) -> Node:
        if self.scale is None:
            return x
        steps = build(divide, x, self.scale)
        if self.bits == 8:
            return build(quantise, steps, build.scalar(0, "int8"))
        codes = build(minimum, build(quantise, steps, build.scalar(_NIBBLE_ZERO, "uint8")), 15)
        pairs = build.reshape(codes, (*x.shape[:3], x.shape[3] // 2, 2))
        low, high = (row_at(build, pairs, member, axis=4) for member in (0, 1))
        return build(add, low, build(multiply, high, 16))

    def decoded(self, build: Builder, codes: Node) -> Node:
        if self.scale is None:
            return codes
        if self.bits == 4:
            shape = replace_at(codes.shape, 3, 2 * codes.shape[3])
            nibbles = build.reshape(build(unpack_codes, codes, bits=4), shape)
            codes = build(subtract, cast(build, nibbles, "int8"), _NIBBLE_ZERO)
        return build(multiply, cast(build, codes, self.scale.dtype), self.scale)
