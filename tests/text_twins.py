"""Tiny language models with the structure of deployed files. Each comes with its feeds."""

import numpy as np
from models import Net, reference
from onnx import helper, numpy_helper
from twin_parts import FLOAT, INT32, MICROSOFT, declare, gelu, shape, size, weights

VOCABULARY, HEADS, HEAD_WIDTH = 50, 2, 16
WIDTH = HEADS * HEAD_WIDTH
LOWEST = float(np.finfo(np.float32).min)


def project(net, x, outputs=WIDTH):
    return net.MatMul(x, weights(net, WIDTH, outputs, fan_in=WIDTH))


def tokens(net, batch, length):
    return net.random.integers(VOCABULARY, size=(batch, length))


def padding_mask(batch, length):
    return (np.arange(length) < np.linspace(length, 1, batch)[:, None]).astype(np.int64)


def split_heads(net, x, order=(0, 2, 1, 3)):
    heads = net.Reshape(x, shape(net, size(net, x, 0), size(net, x, 1), HEADS, HEAD_WIDTH))
    return net.Transpose(heads, perm=order)


def attend(net, queries, turned_keys, values, bias):
    scores = net.Add(net.Div(net.MatMul(queries, turned_keys), HEAD_WIDTH**0.5), bias)
    mixed = net.Transpose(net.MatMul(net.Softmax(scores, axis=3), values), perm=[0, 2, 1, 3])
    return net.Reshape(mixed, shape(net, size(net, mixed, 0), size(net, mixed, 1), WIDTH))


def padding_bias(net, mask):
    return net.Mul(
        net.Sub(1.0, net.Cast(net.Unsqueeze(net.Unsqueeze(mask, [1]), [2]), to=FLOAT)), LOWEST
    )


def genai_decoder():
    """As ONNX Runtime GenAI's builder writes it. Even the width of the cache is left open."""
    net, kept_heads = Net(21), 1
    ids = declare(net, "input_ids", np.int64, "batch", "length")
    mask = declare(net, "attention_mask", np.int64, "batch", "total")
    past = [declare(net, name, np.float32, "batch", kept_heads, "past", "width") for name in "kv"]
    last = net.Cast(net.Sub(net.ReduceSum(mask, [1], keepdims=0), [1]), to=INT32)
    total = net.Cast(size(net, mask, 1), to=INT32)
    angles = np.float32(np.outer(range(64), 0.5 ** np.arange(HEAD_WIDTH // 2)))
    x = net.Gather(net.normal(VOCABULARY, WIDTH), ids)
    y = net.SimplifiedLayerNormalization(x, net.normal(WIDTH), epsilon=1e-5, axis=-1, stash_type=1)
    packed = project(net, y, outputs=WIDTH + 2 * kept_heads * HEAD_WIDTH)
    y, *present = net.GroupQueryAttention(
        *(packed, None, None, *past, last, total, np.cos(angles), np.sin(angles), None, None, None),
        outputs=3,
        num_heads=HEADS,
        kv_num_heads=kept_heads,
        scale=0.25,
        local_window_size=-1,
        softcap=0.0,
        do_rotary=1,
        rotary_interleaved=0,
        **MICROSOFT,
    )
    norm = net.SkipSimplifiedLayerNormalization
    y, _, _, x = norm(x, project(net, y), net.normal(WIDTH), outputs=4, epsilon=1e-5, **MICROSOFT)
    net.nodes[-1].output[1:3] = "", ""
    gate = project(net, y)
    y = project(net, net.Mul(net.Mul(gate, net.Sigmoid(gate)), project(net, y)))
    y = norm(x, y, net.normal(WIDTH), epsilon=1e-5, **MICROSOFT)
    model, feeds = net.model(project(net, y, outputs=VOCABULARY), *present), []
    for batch, lengths in [(1, [19, 1, 3]), (2, [5, 1]), (1, [1])]:
        cache = [np.zeros((batch, kept_heads, 0, HEAD_WIDTH), np.float32)] * 2
        for length in lengths:
            seen = np.ones((batch, cache[0].shape[2] + length), np.int64)
            arrays = tokens(net, batch, length), seen, *cache
            feeds.append(dict(zip(net.feed, arrays, strict=True)))
            _, *cache = reference(model, feeds[-1]).values()
    return model, feeds


def _decoder_branch(net, has_cache):
    """Moves the nodes of one step into a graph."""
    start = len(net.nodes)
    net.random = np.random.default_rng(0)  # both branches have the same weights
    x = net.Gather(net.normal(VOCABULARY, WIDTH), "input_ids")
    queries, *own = (split_heads(net, project(net, x)) for _ in range(3))
    if has_cache:
        own = [net.Concat(name, new, axis=2) for name, new in zip("kv", own, strict=True)]
    total = size(net, own[0], 2)
    positions = net.Range(net.Sub(total, size(net, x, 1)), total, 1)
    is_later = net.Greater(net.Range(0, total, 1), net.Unsqueeze(positions, [1]))
    turned = net.Transpose(own[0], perm=[0, 1, 3, 2])
    x = net.Add(x, attend(net, queries, turned, own[1], net.Where(is_later, LOWEST, 0.0)))
    queries = split_heads(net, project(net, x))
    if has_cache:
        keys, values = "encoder_k", "encoder_v"
        nothing = numpy_helper.from_array(np.zeros((0, HEADS, 1, HEAD_WIDTH), np.float32))
        crossed = [net.Constant(value=nothing) for _ in range(2)]
    else:
        keys, values = crossed = [split_heads(net, project(net, "encoded")) for _ in range(2)]
    turned = net.Transpose(keys, perm=[0, 1, 3, 2])
    x = net.Add(x, attend(net, queries, turned, values, padding_bias(net, "encoder_mask")))
    outputs = [*map(helper.make_empty_tensor_value_info, (x, *own, *crossed))]
    return helper.make_graph(net.nodes[start:], "step", [], outputs)


def merged_decoder():
    """As optimum writes and calls it: the first step gives every cache as empty, whatever its
    length is called, and the later ones return constants in place of the encoder's cache."""
    net, caches = Net(18), {"k": "past", "v": "past", "encoder_k": "source", "encoder_v": "source"}
    declare(net, "encoder_mask", np.int64, "batch", "source")
    declare(net, "input_ids", np.int64, "batch", "length")
    declare(net, "encoded", np.float32, "batch", "source", WIDTH)
    for name, length in caches.items():
        declare(net, name, np.float32, "batch", HEADS, length, HEAD_WIDTH)
    first, later = _decoder_branch(net, False), _decoder_branch(net, True)
    net.nodes.clear()
    has_cache = declare(net, "use_cache_branch", bool, 1)
    model, feeds = (
        net.model(*net.If(has_cache, then_branch=later, else_branch=first, outputs=5)),
        [],
    )
    for batch, source in [(1, 1), (3, 17)]:
        feed = dict.fromkeys(caches, np.zeros((batch, HEADS, 0, HEAD_WIDTH), np.float32))
        feed["encoder_mask"] = padding_mask(batch, source)
        feed["encoded"] = net.normal(batch, source, WIDTH)
        for step in range(3):
            feed = feed | {"input_ids": tokens(net, batch, 1), has_cache: np.array([step > 0])}
            feeds.append(feed)
            _, *kept = reference(model, feed).values()
            feed = feed | {name: new for name, new in zip(caches, kept, strict=True) if new.size}
    return model, feeds


def plain_encoder():
    """BERT as torch's older exporter writes it, which is the form that the optimiser looks for."""
    net = Net(14)
    names = "input_ids", "attention_mask", "token_type_ids"
    ids, mask, kinds = (declare(net, name, np.int64, "batch", "length") for name in names)

    def dense(x):
        return net.Add(net.normal(WIDTH, scale=0.1), project(net, x))

    def normalise(x):
        centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
        deviation = net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2.0), axes=[-1]), 1e-12))
        scaled = net.Mul(net.Div(centred, deviation), 1 + net.normal(WIDTH, scale=0.1))
        return net.Add(scaled, net.normal(WIDTH, scale=0.1))

    positions = net.Slice(np.arange(64)[None], [0], net.Unsqueeze(size(net, ids, 1), [0]), [1], [1])
    x = net.Add(
        net.Gather(net.normal(VOCABULARY, WIDTH), ids), net.Gather(net.normal(2, WIDTH), kinds)
    )
    x = normalise(net.Add(x, net.Gather(net.normal(64, WIDTH), positions)))
    queries, values = split_heads(net, dense(x)), split_heads(net, dense(x))
    keys = split_heads(net, dense(x), (0, 2, 3, 1))
    x = normalise(net.Add(dense(attend(net, queries, keys, values, padding_bias(net, mask))), x))
    model, feeds = net.model(normalise(net.Add(dense(gelu(net, dense(x))), x))), []
    for sizes in [(1, 1), (1, 40), (3, 17)]:
        arrays = tokens(net, *sizes), padding_mask(*sizes), tokens(net, *sizes) % 2
        feeds.append(dict(zip(names, arrays, strict=True)))
    return model, feeds
