"""A model's inputs and outputs, as the tensors that its graph takes and gives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilewright import dtypes
from tilewright.frontends.branches import for_each_outcome
from tilewright.frontends.builder import Builder
from tilewright.frontends.sequences import Packed
from tilewright.frontends.values import OneOf, Value, carried, renumbered, resolved
from tilewright.graph.ir import Node, labelled
from tilewright.graph.sizes import tensor_of_sizes
from tilewright.loops import arithmetic
from tilewright.loops.expr import Size
from tilewright.runtime.program import TensorInfo

# Where a model says nothing of the tensors in a sequence, code is made for each of these.
_UNDECLARED_RANKS = range(5)


def input_value(
    build: Builder, info: TensorInfo, parts: Iterator[Node], is_unranked: bool
) -> Value:
    flag = next(parts) if info.is_optional else None
    content: Node | Packed = next(parts)
    if info.is_sequence and isinstance(content, Node):
        # Like ONNX Runtime, this does not hold the items to their declared sizes.
        ranks = _UNDECLARED_RANKS if is_unranked else [len(info.shape)]
        content = Packed(content, next(parts), {rank: (None,) * rank for rank in ranks})
    if flag is None:
        return content
    return OneOf(arithmetic.select(build.truth(flag), 0, 1), (content, None))


class Outputs:
    def __init__(
        self, build: Builder, values: Mapping[str, Value], declared: Sequence[TensorInfo]
    ) -> None:
        self._build, self._types = build, {info.name: info.dtype for info in declared}
        self.nodes: dict[str, Node] = {}
        self.ranks: dict[str, Size] = {}
        self.infos = tuple(self._add(name, carried(build, value)) for name, value in values.items())

    def _add(self, name: str, value: OneOf) -> TensorInfo:
        build = self._build
        build.name, contents = name, [option for option in value.options if option]
        content = self._content(name, value)
        if isinstance(content, Packed):
            longest = max(content.patterns.values(), key=len, default=())
            shape = tuple(f"{name}[{a}]" if s is None else s for a, s in enumerate(longest))
            nodes = [content.elements, content.shapes]
        else:
            build.name_sizes(name, content.shape)
            shape, nodes = tuple(labelled(s, build.labels) for s in content.shape), [content]
        if len(contents) > 1:
            ranks = [option.rank if isinstance(option, Node) else 0 for option in value.options]
            self.ranks[name] = renumbered(value.choice, ranks)
            if all(isinstance(size, int) for size in shape):  # which would pass for its only shape
                shape = (f"{name}[0]", *shape[1:])
        info = TensorInfo(name, shape, content.dtype, is_sequence=isinstance(content, Packed))
        if len(contents) < len(value.options):
            is_present = renumbered(value.choice, [int(bool(option)) for option in value.options])
            nodes.insert(0, tensor_of_sizes((is_present,), (), dtypes.BOOL, name))
            info = replace(info, is_optional=True)
        self.nodes.update(zip((part.name for part in info.parts), nodes, strict=True))
        return info

    def _content(self, name: str, value: OneOf) -> Node | Packed:
        """One tensor of the greatest rank that the value may have, or its sequence."""
        build, contents = self._build, [option for option in value.options if option]
        if not contents:
            dtype = self._types.get(name, "")
            return build.scalar(0, dtype if dtype in dtypes.STORABLE else "float32")
        if len(contents) == 1:
            return contents[0]
        fullest = max((x for x in contents if isinstance(x, Node)), key=lambda x: x.rank)

        def filled_up() -> list[Value]:
            x = resolved(build, value) or fullest
            assert isinstance(x, Node)
            return [build.reshape(x, (1,) * (fullest.rank - x.rank) + x.shape)]

        (merged,) = for_each_outcome(build, filled_up)
        assert isinstance(merged, Node)
        return merged
