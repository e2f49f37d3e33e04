"""Collects the constants that kernels read, and computes them in the layouts that they want."""

import zlib
from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.compiler.options import Progress
from tilewright.compiler.places import byte_buffer
from tilewright.graph.ir import Node
from tilewright.hardware.cores import usable_cpus
from tilewright.locks import cached_property
from tilewright.loops import index
from tilewright.loops.expr import Buffer
from tilewright.runtime.memory import Array, allocate, allocate_all
from tilewright.runtime.program import Program
from tilewright.tensors.evaluate import evaluate_all
from tilewright.tensors.tensor import Tensor, compute, in_dependency_order, placeholder

_LEAST_THREADED_BYTES = 1 << 18
_SAMPLED = 256  # elements, which tell nearly all unequal constants apart
_MOST_THREADS = 8  # these saturate the memory


@dataclass(frozen=True, eq=False)
class _Recipe:
    buffer: Buffer
    formula: Tensor
    sources: tuple[tuple[Tensor, Node], ...]  # the constant behind each placeholder

    @property
    def byte_count(self) -> int:
        return int(index.of(index.product(self.formula.shape)).high) * dtypes.byte_width(
            self.formula.dtype
        )


class Weights:
    """The weights of one program, in the order of their first use."""

    def __init__(self, merges_equal: bool = False) -> None:
        """The sides of a merged decoder each fold the same constants, into nodes of their own."""
        self._recipes: dict[Hashable, _Recipe] = {}
        self._merges_equal = merges_equal
        self._by_sample: dict[Hashable, Node] = {}

    @property
    def buffers(self) -> list[Buffer]:
        return [recipe.buffer for recipe in self._recipes.values()]

    def plain(self, node: Node) -> Buffer:
        node = self._first_equal(node)
        if node not in self._recipes:
            source = placeholder(node.shape, node.dtype)
            self._add(node, compute(node.shape, lambda *i: source[i]), [(source, node)])
        return self._recipes[node].buffer

    def packed(self, formula: Tensor, nodes: Mapping[Tensor, Node]) -> Buffer:
        """`nodes` has the constant behind each placeholder of the formula."""
        sources = [tensor for tensor in in_dependency_order([formula]) if tensor.is_placeholder]
        key = (formula, *(self._first_equal(nodes[source]) for source in sources))
        if key not in self._recipes:
            self._add(key, formula, [(source, nodes[source]) for source in sources])
        return self._recipes[key].buffer

    def _first_equal(self, node: Node) -> Node:
        if not self._merges_equal or (data := node.data) is None:
            return node
        sample = data.flat[:: 1 + data.size // _SAMPLED].tobytes()
        first = self._by_sample.setdefault((node.shape, node.dtype, sample), node)
        is_equal = first is node or np.asarray(first.data).tobytes() == data.tobytes()
        return first if is_equal else node

    def _add(self, key: Hashable, formula: Tensor, sources: list[tuple[Tensor, Node]]) -> None:
        buffer = byte_buffer(f"weight{len(self._recipes)}")
        self._recipes[key] = _Recipe(buffer, formula, tuple(sources))

    def compute(self, progress: Progress) -> tuple[Array, ...]:
        recipes = list(self._recipes.values())
        blocks = allocate_all([recipe.byte_count for recipe in recipes], "The model's weights")

        # Those of the same constants are made together, since they may have steps in common.
        batches: dict[Hashable, list[tuple[_Recipe, Array]]] = {}
        for recipe, block in zip(recipes, blocks, strict=True):
            batches.setdefault(recipe.sources, []).append((recipe, block))

        # NumPy gives up the GIL while it copies, which for small weights is not worth a thread.
        pool = ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS))
        try:
            jobs = [
                pool.submit(_fill, batch).result
                if sum(len(block) for _, block in batch) >= _LEAST_THREADED_BYTES
                else partial(_fill, batch)
                for batch in batches.values()
            ]
            for number, finish in enumerate(jobs):
                progress("Packing weights", number, len(jobs))
                finish()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return tuple(blocks)


def _fill(batch: list[tuple[_Recipe, Array]]) -> None:
    outputs = {}
    for recipe, block in batch:
        shape: Any = recipe.formula.shape
        outputs[recipe.formula] = block.view(dtypes.to_numpy(recipe.formula.dtype)).reshape(shape)
    arrays: Any = {source: node.data for source, node in batch[0][0].sources}
    evaluate_all(outputs, arrays)


class WeightPool:
    """Keeps one copy of each weight for all the programs of a model."""

    def __init__(self, weights: tuple[Array, ...] = ()) -> None:
        self._first = weights

    @cached_property
    def _by_checksum(self) -> dict[int, Array]:
        return {zlib.crc32(weight.data): weight for weight in self._first}

    def adopted(self, program: Program) -> Program:
        return replace(program, weights=tuple(map(self._shared, program.weights)))

    def _shared(self, weight: Array) -> Array:
        checksum = zlib.crc32(weight.data)
        known = self._by_checksum.get(checksum)
        if known is None or not np.array_equal(known, weight):
            # A copy, since the weight would keep its whole block alive.
            known = self._by_checksum[checksum] = allocate(len(weight), "A weight")
            known[...] = weight
        return known
