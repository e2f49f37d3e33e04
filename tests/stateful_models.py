"""Small models with state, and ONNX Runtime with that state fed by hand."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
from models import Net, assert_same, parsed, reference_for
from onnx import helper

HEADS, SIZE, WIDTH, WORDS = 2, 8, 16, 11
MICROSOFT = {"domain": "com.microsoft"}


@dataclass
class Case:
    model: onnx.ModelProto
    pairs: dict
    start: Callable  # the state's first arrays, given the batch size
    feed: Callable  # given a generator, the batch size, the rows so far, and the new ones
    supplied: tuple = ()  # the inputs that a stream can do without
    tolerance: float = 1e-5
    options: dict = field(default_factory=dict)


class ByHand:
    """ONNX Runtime as a stream."""

    def __init__(self, case, batch):
        self.case, self.batch, self.length = case, batch, 0
        self.state, self.run = case.start(batch), reference_for(case.model)
        self.random = np.random.default_rng(batch)

    def step(self, count):
        """The inputs that a stream needs for that many new rows, and the outputs to expect."""
        feed = self.case.feed(self.random, self.batch, self.length, count)
        outputs = self.run(feed | self.state)
        for name, output in self.case.pairs.items():
            present = outputs.pop(output)
            self.state[name] = self.state[name] if present.shape[:1] == (0,) else present  # a dummy
        self.length += count
        return {name: x for name, x in feed.items() if name not in self.case.supplied}, outputs

    def check(self, stream, *counts):
        for count in counts:
            feed, expected = self.step(count)
            assert_same(stream.run(feed), expected, self.case.tolerance)


def named(net, outputs):
    for name, value in outputs.items():
        net.nodes.append(helper.make_node("Identity", [value], [name]))
    return net.model(*outputs)


def ids(random, batch, count):
    return {"input_ids": random.integers(0, WORDS, (batch, count))}


def heads(net, x):
    split = net.Reshape(projected(net, x), np.array([0, 0, HEADS, SIZE]))
    return net.Transpose(split, perm=[0, 2, 1, 3])


def joined(net, x):
    return net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3]), np.array([0, 0, WIDTH]))


def projected(net, x):
    return net.MatMul(x, net.normal(WIDTH, WIDTH, scale=0.3))


def coded(net, x):
    codes = net.random.integers(0, 256, (WIDTH, 1, WIDTH // 2), np.uint8)
    sizes = {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": WIDTH}
    return net.MatMulNBits(x, codes, net.normal(WIDTH, scale=0.05), **sizes, **MICROSOFT)


def decoder(layer, extras=None, *, length="past", size=SIZE, opset=24, last=projected, **options):
    """Two layers, each `layer(net, x, keys, values)`. A bad last token fails after all of them."""
    net = Net(opset)
    tokens = net.input(np.zeros((1, 1), np.int64), ["batch", "count"], "input_ids")
    declared, feed = extras or ({}, lambda *_: {})
    for name, (dtype, shape) in declared.items():
        net.input(np.zeros((), dtype), shape, name)
    words = net.Min(tokens, np.int64(WORDS - 1))
    x, pairs, presents = net.Gather(net.normal(WORDS, WIDTH), words), {}, {}
    for number in range(2):
        names = {f"past_key_values.{number}.{k}": f"present.{number}.{k}" for k in ("key", "value")}
        pasts = [net.input(np.float32(0), ["batch", HEADS, length, size], name) for name in names]
        mixed, *caches = layer(net, x, *pasts)
        x, pairs = net.Add(x, mixed), pairs | names
        presents |= zip(names.values(), caches, strict=True)
    scores = last(net, x)
    own = net.GatherElements(scores, net.Unsqueeze(tokens, np.array([2])), axis=2)
    rows = length if isinstance(length, int) else 0
    return Case(
        named(net, {"logits": net.Sub(scores, own), **presents}),
        pairs,
        lambda batch: dict.fromkeys(pairs, np.zeros((batch, HEADS, rows, SIZE), np.float32)),
        lambda random, batch, past, count: ids(random, batch, count) | feed(batch, past, count),
        tuple(declared.keys() & {"attention_mask", "position_ids"}),
        **options,
    )


def attended(net, queries, keys, values, bias=0.0):
    scores = net.Add(net.MatMul(queries, net.Transpose(keys, perm=[0, 1, 3, 2])), bias)
    return joined(net, net.MatMul(net.Softmax(net.Mul(scores, 0.3)), values))


MASK_AND_POSITIONS = (
    {
        "attention_mask": (np.int64, ["batch", "total"]),
        "position_ids": (np.int64, ["batch", "count"]),
    },
    lambda batch, past, count: {
        "attention_mask": np.ones((batch, past + count), np.int64),
        "position_ids": np.tile(np.arange(past, past + count), (batch, 1)),
    },
)


def concatenating():
    def layer(net, x, *pasts):
        positions = net.Unsqueeze(net.Cast("position_ids", to=1), np.array([2]))
        x = net.Add(x, net.Sin(positions))
        caches = [net.Concat(past, heads(net, x), axis=2) for past in pasts]
        bias = net.Log(net.Unsqueeze(net.Cast("attention_mask", to=1), np.array([1, 2])))
        return attended(net, heads(net, x), *caches, bias), *caches

    return decoder(layer, MASK_AND_POSITIONS)


def standard_attention():
    def layer(net, x, *pasts):
        parts = (heads(net, x) for _ in range(3))
        mixed, *caches = net.Attention(*parts, None, *pasts, is_causal=1, outputs=3)
        return joined(net, mixed), *caches

    return decoder(layer, opset=23)


def multi_head():
    def layer(net, x, *pasts):
        parts = (projected(net, x) for _ in range(3))
        return net.MultiHeadAttention(
            *parts, None, None, None, *pasts, num_heads=HEADS, outputs=3, **MICROSOFT
        )

    return decoder(layer)


def _grouped_layer(net, x, pasts, lasts, total):
    parts = (projected(net, x) for _ in range(3))
    counts = {"num_heads": HEADS, "kv_num_heads": HEADS, "scale": 0.1}
    return net.GroupQueryAttention(*parts, *pasts, lasts, total, **counts, outputs=3, **MICROSOFT)


def grouped(**options):
    """As GenAI's builder writes it: the lengths come from the mask, and the head size is open."""

    def layer(net, x, *pasts):
        lengths = net.ReduceSum("attention_mask", np.array([1]), keepdims=0)
        total = net.Gather(net.Shape("attention_mask"), np.int64(1))
        lasts, total = (net.Cast(n, to=6) for n in (net.Sub(lengths, np.int64(1)), total))
        return _grouped_layer(net, x, pasts, lasts, total)

    return decoder(layer, MASK_AND_POSITIONS, size="kv_cache_dim", **options)


def quantised():
    return grouped(last=coded, tolerance=2e-3)  # the cache has 11 bits


def grouped_by_lengths(length="past"):
    extras = (
        {"lasts": (np.int32, ["batch"]), "total": (np.int32, [])},
        lambda batch, past, count: {
            "lasts": np.full(batch, past + count - 1, np.int32),
            "total": np.array(past + count, np.int32),
        },
    )

    def layer(net, x, *pasts):
        return _grouped_layer(net, x, pasts, "lasts", "total")

    return decoder(layer, extras, length=length)


def grouped_in_a_buffer():
    return grouped_by_lengths(length=80)


def scattering(mode="linear", length=80):
    extras = (
        {"starts": (np.int64, ["batch"])},
        lambda batch, past, _: {"starts": past + np.arange(batch)},
    )

    def layer(net, x, *pasts):
        caches = [net.TensorScatter(past, heads(net, x), "starts", mode=mode) for past in pasts]
        return attended(net, heads(net, x), *caches), *caches

    return decoder(layer, extras, length=length)


def circular():
    return scattering("circular", length=41)


def sliding():
    """The cache changes its shape in a way that is not an update."""

    def layer(net, x, *pasts):
        caches = [net.Concat(past, heads(net, x), axis=2) for past in pasts]
        kept = (net.Slice(cache, *np.array([[-6], [2**62], [2]])) for cache in caches)
        return attended(net, heads(net, x), *caches), *kept

    return decoder(layer)


def recurrent():
    """An LSTM under a GRU. The batch has no name that the state shares with the input."""
    net = Net()
    x = net.input(np.float32(0), ["count", "batch", 3], "x")
    h, c, state = (net.input(np.float32(0), [1, None, 5], name) for name in ("h0", "c_in", "state"))
    weights = net.normal(1, 20, 3), net.normal(1, 20, 5, scale=0.5)
    y, h, c = net.LSTM(x, *weights, None, None, h, c, hidden_size=5, outputs=3)
    weights = net.normal(1, 15, 5), net.normal(1, 15, 5, scale=0.5)
    y = net.Squeeze(y, np.array([1]))
    y, state = net.GRU(y, *weights, None, None, state, hidden_size=5, outputs=2)
    pairs = {"h0": "hn", "c_in": "c_out", "state": "stateN"}
    return Case(
        named(net, {"hn": h, "y": y, "c_out": c, "stateN": state}),
        pairs,
        lambda batch: dict.fromkeys(pairs, np.zeros((1, batch, 5), np.float32)),
        lambda random, batch, _, count: {"x": random.standard_normal((count, batch, 3), "f4")},
    )


def filtering():
    """The state's size depends on the data."""
    model = parsed("""
        filtering (float[batch, count] x, float[kept] seen_in) => (float y, float[?] seen_out) {
            flat = Constant<value_ints = [-1]>()
            new = Reshape(x, flat)
            all = Concat<axis = 0>(seen_in, new)
            mean = ReduceMean<keepdims = 0>(all)
            is_large = GreaterOrEqual(all, mean)
            seen_out = Compress(all, is_large)
            y = ReduceSum<keepdims = 0>(seen_out)
        }""")
    return Case(
        model,
        {"seen_in": "seen_out"},
        lambda _: {"seen_in": np.zeros(0, np.float32)},
        lambda random, batch, _, count: {"x": random.random((batch, count), "f4")},
    )


def merged():
    """As optimum writes it: later runs give an empty dummy for the encoder's cache."""
    net = Net()
    tokens = net.input(np.zeros((1, 1), np.int64), ["batch", "count"], "input_ids")
    encoded = net.input(np.float32(0), ["batch", "source", WIDTH], "encoder_hidden_states")
    pairs = {f"past_key_values.0.{k}.key": f"present.0.{k}.key" for k in ("decoder", "encoder")}
    own, other = (
        net.input(np.float32(0), ["batch", HEADS, length, SIZE], name)
        for name, length in zip(pairs, ("past", "source_out"), strict=True)
    )
    flag = net.input(np.array([False]), name="use_cache_branch")
    table, weight = net.constant(net.normal(WORDS, WIDTH)), net.constant(net.normal(WIDTH, WIDTH))

    def side(is_first):
        start, net.random = len(net.nodes), np.random.default_rng(1)
        x = net.Gather(table, tokens)
        queries, keys = heads(net, x), heads(net, x)
        keys = keys if is_first else net.Concat(own, keys, axis=2)
        source = heads(net, encoded) if is_first else other
        y = net.Add(attended(net, queries, keys, keys), attended(net, queries, source, source))
        dummy = np.zeros((0, HEADS, 1, SIZE), np.float32)
        outputs = net.MatMul(y, weight), keys, net.Identity(source if is_first else dummy)
        nodes = net.nodes[start:]
        return helper.make_graph(
            nodes, "side", [], map(helper.make_empty_tensor_value_info, outputs)
        )

    sides = {"then_branch": side(False), "else_branch": side(True)}
    net.nodes.clear()
    outputs = net.If(flag, **sides, outputs=3)
    return Case(
        named(net, dict(zip(["logits", *pairs.values()], outputs, strict=True))),
        pairs,
        lambda batch: dict.fromkeys(pairs, np.zeros((batch, HEADS, 0, SIZE), np.float32)),
        lambda random, batch, past, count: {
            **ids(random, batch, count),
            "encoder_hidden_states": np.random.default_rng(0).random((batch, 7, WIDTH), "f4"),
            "use_cache_branch": np.array([past > 0]),
        },
        ("use_cache_branch",),
    )


GROWING = [concatenating, standard_attention, multi_head, grouped, quantised, grouped_by_lengths]
FIXED = [grouped_in_a_buffer, scattering, circular]
SWAPPED = [sliding, recurrent, filtering]
CASES = [*GROWING, merged, *FIXED, *SWAPPED]
# Long enough for a cache to move, and for a circular one to come round.
COUNTS = (3, 1, 1, *[1] * 34, 1, 1, 1, 1)
