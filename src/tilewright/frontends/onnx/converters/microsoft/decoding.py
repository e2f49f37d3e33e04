"""What decoders do beside their networks: banning repeats, and aligning text with speech."""

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.frontends.onnx.converters.control import row_at
from tilewright.frontends.onnx.converters.indexing import take
from tilewright.frontends.onnx.converters.microsoft.domain import converts_microsoft
from tilewright.frontends.onnx.converters.shapes import squeeze
from tilewright.graph.ir import Node
from tilewright.loops import index
from tilewright.operators.decoding import cheapest_path, without_repeats


@converts_microsoft("DynamicTimeWarping")
def _warp(build: Builder, costs: Node) -> Node:
    if costs.rank not in (2, 3) or not dtypes.is_float(costs.dtype):
        raise Error("it needs one matrix of floats")
    table = build(cheapest_path, squeeze(build, costs, axes=range(costs.rank - 2)))
    (start,) = build.read_sizes(take(build, row_at(build, table, 0), 0, 0, 1))
    return take(
        build, table, 1, start, build.natural(index.plain(table.shape[1] - start), "length")
    )


@converts_microsoft("NGramRepeatBlock")
def _ban_repeats(build: Builder, ids: Node, scores: Node, *, ngram_size: int) -> Node:
    if (ids.rank, scores.rank) != (2, 2) or not dtypes.is_float(scores.dtype) or ngram_size < 1:
        raise Error("it needs a matrix of ids, one of scores in floats, and a positive ngram_size")
    ids = build.assume_shape(ids, (scores.shape[0], ids.shape[1]))
    return build(without_repeats, ids, scores, size=ngram_size)
