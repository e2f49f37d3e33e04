"""ONNX Runtime's grouped attention, with its caches, and its rotary embeddings."""

from functools import cached_property
from itertools import accumulate

import numpy as np
import pytest
from models import Net, assert_close, assert_same, reference, steps

import tilewright as tw

DOMAIN = "com.microsoft"
HEADS, GROUPS, SIZE = 4, 2, 32
OPTIONAL = ("cosines", "sines", "positions", "bias", "sinks", "key_scale", "value_scale")
OPTIONAL += ("query_gain", "key_gain", "counts")


def tables(pairs=SIZE // 2, rows=40, dtype=np.float32):
    angles = np.outer(np.arange(rows), 0.7 ** np.arange(pairs))
    return {"cosines": np.cos(angles).astype(dtype), "sines": np.sin(angles).astype(dtype)}


class Decoder:
    """One GroupQueryAttention with open sizes. An optional operand that is a shape is an input."""

    def __init__(self, *, packed=False, dtype=np.float32, codes=None, new="length", **options):
        net = self.net = Net()
        self.dtype, self.cache = dtype, codes or (dtype, SIZE)
        self.widths = {"q": HEADS * SIZE, "k": GROUPS * SIZE, "v": GROUPS * SIZE}
        self.widths = {"q": sum(self.widths.values())} if packed else self.widths
        self.is_shared = new == 0

        def given(name, element, *shape):
            return net.input(np.zeros((), element), shape, name)

        operands = [
            given(name, dtype, "batch", "length" if name == "q" else new, width)
            for name, width in self.widths.items()
        ]
        operands += [None, None] * packed
        for name in ("keys", "values"):
            operands.append(given(name, self.cache[0], "batch", GROUPS, "past", self.cache[1]))
        mask = given("mask", np.int64, "batch", "total")
        total = net.Cast(net.Gather(net.Shape(mask), np.int64(1)), to=6)
        operands += [given("lasts", np.int32, "batch"), total]
        for name in OPTIONAL:
            value = options.pop(name, None)
            operands.append(given(name, *value) if isinstance(value, tuple) else value)
        options |= {"outputs": 3 + ("qk_output" in options), "domain": DOMAIN}
        self.outputs = net.GroupQueryAttention(
            *operands, num_heads=HEADS, kv_num_heads=GROUPS, **options
        )
        self.model = net.model(*self.outputs)

    @cached_property
    def module(self):
        return tw.compile(self.model)

    def start(self, batch, room=0):
        empty = np.zeros((batch, GROUPS, room, self.cache[1]), self.cache[0])
        self.past = {"keys": empty, "values": empty}

    def feed(self, count, lengths, total=None, **more):
        feed = {
            name: self.net.normal(len(lengths), count, width).astype(self.dtype)
            for name, width in self.widths.items()
        }
        if self.is_shared:
            feed |= {name: feed[name][:, :0] for name in "kv"}
        mask = np.ones((len(lengths), total or max(lengths)), np.int64)
        return feed | self.past | {"mask": mask, "lasts": np.int32(lengths) - 1} | more

    def step(self, *arguments, tolerance=1e-5, rows=None, **more):
        """ONNX Runtime leaves anything in a sliding cache beyond its `rows`."""
        feed = self.feed(*arguments, **more)
        results, expected = self.module.run(feed), reference(self.model, feed)
        for name in self.outputs[1:] if rows else ():
            expected[name][:, :, rows:] = 0
        assert_same(results, expected, tolerance)
        self.past = dict(zip(self.past, list(results.values())[1:3], strict=True))

    @property
    def is_fused(self):
        return any("attention" in step.operators for step in steps(self.module))


def test_generation_from_one_saved_file(tmp_path):
    decoder = Decoder(packed=True, do_rotary=1, **tables())
    assert decoder.is_fused
    decoder.module.save(tmp_path / "model.tw")
    decoder.module = tw.load(tmp_path / "model.tw")
    for room in (0, 39):
        decoder.start(1, room)
        for count, length in [(1, 1), (34, 35), (1, 36), (3, 39)]:
            decoder.step(count, [length])
        decoder.start(3, room)
        decoder.step(5, [5, 1, 3])
        decoder.step(1, [6, 2, 4])
        decoder.step(1, [7, 3, 5])


@pytest.mark.parametrize("opt_level", [0, 3])
def test_no_past_and_a_total_length_from_data(opt_level):
    net = Net()
    new = net.input(net.normal(2, 5, (HEADS + 2 * GROUPS) * SIZE))
    lengths = net.input(np.int32([4, 2])), net.input(np.int32([5]))
    operands = new, *[None] * 4, *lengths, *tables().values(), None, None, net.normal(HEADS)
    options = {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1, "domain": DOMAIN}
    net.check(*net.GroupQueryAttention(*operands, outputs=3, **options), opt_level=opt_level)


def test_layers_share_the_work_on_positions():
    decoder = Decoder(packed=True, do_rotary=1, **tables())
    net, first = decoder.net, decoder.net.nodes[-1]
    operands = [net.input(np.float32(0), ("batch", "length", decoder.widths["q"]))]
    operands += [name or None for name in first.input[1:]]
    options = {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1, "domain": DOMAIN}
    both = net.model(*decoder.outputs, *net.GroupQueryAttention(*operands, outputs=3, **options))
    kernels = [set(step.operators) for step in steps(tw.compile(both))]
    assert sum("gather" in names for names in kernels) == 2
    # Each has two rotations, two caches and the attention, and nothing else copies its heads.
    assert sum(bool(names & {"transpose", "slice", "update_cache"}) for names in kernels) == 10


OPTIONS = {
    "interleaved part": {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.3, **tables(8)},
    "window and cap": {"local_window_size": 3, "softcap": 1.5, "do_rotary": 1, **tables(8)},
    "smooth": {"smooth_softmax": 1},
    "sinks": {"sinks": np.float32([-1, 0.5, 3, 200]), "local_window_size": 4},
    "both ways": {"causal": 0},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    decoder = Decoder(**OPTIONS[name])
    assert decoder.is_fused
    decoder.start(1)
    for count, length in [(6, 6), (1, 7), (4, 11)]:
        decoder.step(count, [length])
    decoder.start(2, 9)
    decoder.step(4, [4, 4])
    decoder.step(1, [5, 3])


def test_given_positions_and_a_bias():
    shapes = {
        "positions": (np.int64, "batch", "length"),
        "bias": (np.float32, "batch", 1, "length", "total"),
    }
    decoder = Decoder(do_rotary=1, **tables(), **shapes)
    assert decoder.is_fused
    decoder.start(2)
    for count, total in [(3, 3), (1, 4)]:
        positions = decoder.net.random.integers(0, 30, (2, count))
        bias = decoder.net.normal(2, 1, count, total)
        decoder.step(count, [total, total], positions=positions, bias=bias)
    for position in (-1, 40):
        more = {"positions": np.int64([[0], [position]]), "bias": decoder.net.normal(2, 1, 1, 5)}
        with pytest.raises(tw.Error, match="out of range"):
            decoder.module.run(decoder.feed(1, [5, 5], **more))


@pytest.mark.parametrize("mode", [1, 2])
def test_scores_and_weights(mode):
    decoder = Decoder(qk_output=mode, local_window_size=3, smooth_softmax=1)
    decoder.start(1, 8)
    decoder.step(5, [5])


def test_lengths_out_of_range_are_errors():
    decoder = Decoder(do_rotary=1, **tables(rows=6))
    decoder.start(1, 4)
    wrong = [(1, 0, 3), (1, 4, 3), (1, 2**31 - 1, 3), (1, -(2**31) + 1, 3), (3, 2, 4), (1, 6, 6)]
    for count, length, total in [*wrong, (7, 7, 7)]:
        with pytest.raises(tw.Error, match="out of range"):
            decoder.module.run(decoder.feed(count, [length], total))
    decoder.step(2, [2])


@pytest.mark.parametrize("room", [3, 5])
def test_a_sliding_cache(room):
    decoder = Decoder(sliding_window_cache=1, local_window_size=3, do_rotary=1, **tables())
    assert decoder.is_fused
    for batch, counts in [(1, (2, 1, 1, 1, 1, 9, 1, 2, 1, 1)), (2, (7, 1))]:
        decoder.start(batch, room)
        for count, length in zip(counts, accumulate(counts), strict=True):
            rows = length
            while rows > room:
                rows -= room - 2
            decoder.step(count, [length] * batch, rows=rows)
    decoder.start(1)
    with pytest.raises(tw.Error, match="a cache of at least 3 rows"):
        decoder.module.run(decoder.feed(1, [1]))


def test_padded_chunks():
    decoder = Decoder(counts=(np.int32, "batch"), do_rotary=1, **tables(rows=12))
    decoder.start(2, 12)
    for counts, lengths in [([4, 2], [4, 2]), ([0, 3], [4, 5]), ([4, 1], [8, 6])]:
        feed = decoder.feed(4, lengths, 12, counts=np.int32(counts))
        actual, expected = (
            list(results.values())
            for results in (decoder.module.run(feed), reference(decoder.model, feed))
        )
        is_token = np.arange(4) < np.int32(counts)[:, None]
        assert_close(actual[0][is_token], expected[0][is_token])
        for cache, wanted in zip(actual[1:], expected[1:], strict=True):
            assert_close(cache, wanted)
        decoder.past = dict(zip(decoder.past, actual[1:], strict=True))


def test_a_layer_that_reads_the_cache_of_another():
    decoder = Decoder(new=0, do_rotary=1, **tables())
    for count, length in [(3, 3), (1, 5)]:
        decoder.past = {name: decoder.net.normal(1, GROUPS, 6, SIZE) for name in ("keys", "values")}
        decoder.step(count, [length])


@pytest.mark.parametrize(
    ("bits", "codes", "kind", "shape"),
    [
        (8, (np.int8, SIZE), "PER_TENSOR", (1,)),
        (4, (np.uint8, SIZE // 2), "PER_CHANNEL", (1, GROUPS, 1, SIZE)),
    ],
)
def test_a_quantised_cache(bits, codes, kind, shape):
    scales = np.random.default_rng(0).uniform(2, 4, (2, *shape)).astype(np.float32) / 2**bits
    options = {"kv_cache_bit_width": bits, "k_quant_type": kind, "v_quant_type": kind}
    decoder = Decoder(codes=codes, key_scale=scales[0], value_scale=scales[1], **options)
    decoder.start(2)
    decoder.step(3, [3, 3])
    decoder.step(1, [4, 4])


def test_float16():
    decoder = Decoder(dtype=np.float16, do_rotary=1, **tables(dtype=np.float16))
    assert decoder.is_fused
    decoder.start(1)
    decoder.step(5, [5], tolerance=2e-3)
    decoder.step(1, [6], tolerance=2e-3)


def test_norms_of_queries_and_keys():
    """ONNX Runtime has these only on a GPU."""
    gains = dict(zip(("query_gain", "key_gain"), Net().normal(2, SIZE), strict=True))
    decoder, plain = Decoder(k_norm_epsilon=0.5, **gains), Decoder()
    decoder.start(1)
    feed = decoder.feed(3, [3])
    normalised = {}
    for name, gain, epsilon in zip("qk", gains.values(), (1e-6, 0.5), strict=True):
        x = feed[name].reshape(1, 3, -1, SIZE)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gain
        normalised[name] = x.reshape(1, 3, -1)
    assert_same(decoder.module.run(feed), reference(plain.model, feed | normalised))


def test_sparse_attention():
    """ONNX Runtime needs the present to share the past's memory, so GroupQueryAttention checks."""
    layouts = np.tril(np.random.default_rng(0).random((2, 5, 5)) < 0.5) | np.eye(5, dtype=bool)
    starts = np.pad(layouts.sum(2).cumsum(1), [(0, 0), (1, 0)]).astype(np.int32)
    columns = np.int32([np.resize(layout.nonzero()[1], 15) for layout in layouts])
    bias = np.where(np.tile(layouts, (2, 1, 1)).repeat(4, 1).repeat(4, 2), 0, -np.inf)
    dense = Decoder(do_rotary=1, bias=(np.float32, 1, HEADS, "length", "total"), **tables())
    net, (*operands, lasts, total, cosines, sines) = dense.net, dense.net.nodes[-1].input[:9]
    operands += [starts, columns, total, net.Add(lasts, np.int32(1)), cosines, sines]
    options = {"num_heads": HEADS, "kv_num_heads": GROUPS, "sparse_block_size": 4, "do_rotary": 1}
    module = tw.compile(
        net.model(*net.SparseAttention(*operands, outputs=3, domain=DOMAIN, **options))
    )
    assert any("attention" in step.operators for step in steps(module))
    dense.start(2, 20)
    for count, length in [(17, 17), (1, 18)]:
        rows = np.float32(bias[None, :, length - count : length, :length])
        feed = dense.feed(count, [length] * 2, bias=rows)
        actual = list(module.run(feed).values())
        for result, wanted in zip(actual, reference(dense.model, feed).values(), strict=True):
            assert_close(result, wanted)
        dense.past = dict(zip(dense.past, actual[1:], strict=True))


@pytest.mark.parametrize(
    ("shape", "pairs", "positions", "attributes"),
    [
        ((2, 3, 24), 4, [[5, 0, 9], [1, 2, 3]], {}),
        ((2, 3, 24), 3, [7], {"num_heads": 2, "rotary_embedding_dim": 6, "interleaved": 1}),
        ((2, 5, 3, 8), 4, [[5, 0, 9], [1, 2, 3]], {"num_heads": 5, "rotary_embedding_dim": 4}),
        ((2, 5, 3, 8), 4, [2], {"interleaved": 1}),
    ],
)
def test_rotary_embedding(shape, pairs, positions, attributes):
    net = Net()
    x = net.input(net.normal(*shape), ("batch", *shape[1:-2], "length", shape[-1]))
    given = net.input(np.int64(positions), ("batch", "length") if len(positions) > 1 else None)
    angles = tables(pairs, rows=10).values()
    module = net.check(net.RotaryEmbedding(x, given, *angles, domain=DOMAIN, **attributes))
    for shift in (-8, 8):
        with pytest.raises(tw.Error, match="out of range"):
            module.run(net.feed | {given: net.feed[given] + shift})


@pytest.mark.parametrize("layout", [0, 1])
def test_multimodal_rotary_embedding(layout):
    net = Net()
    x = net.input(net.normal(2, 3, 40), ("batch", "length", 40))
    positions = net.input(net.random.integers(0, 40, (3, 2, 3)), (3, "batch", "length"))
    options = {"mrope_section": [4, 3, 1], "mrope_layout": layout, "interleaved": layout}
    options |= {"num_heads": 2, "rotary_embedding_dim": 16, "scale": 1.5, "domain": DOMAIN}
    net.check(net.MRotaryEmbedding(x, positions, *tables(8).values(), **options))
