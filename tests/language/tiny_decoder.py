"""A decoder of one layer as optimum lays it out, with a tokenizer that has one token a byte."""

import json

import numpy as np
import onnx
import tokenizers
from models import Net, reference_for
from tokenizers import decoders, pre_tokenizers

BEGIN, END, OTHER_END = 256, 257, 258
VOCABULARY, CONTEXT, HEADS, HEAD_WIDTH = 259, 600, 2, 20
WIDTH = HEADS * HEAD_WIDTH
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def decoder(seed=0):
    net = Net(seed=seed)
    tokens = net.input(np.int64(0), ("batch", "length"), "input_ids")
    mask = net.input(np.int64(0), ("batch", "total"), "attention_mask")
    positions = net.input(np.int64(0), ("batch", "length"), "position_ids")
    table = net.constant(net.normal(VOCABULARY, WIDTH))
    x = net.Add(net.Gather(table, tokens), net.Gather(net.normal(CONTEXT, WIDTH), positions))

    def layer(x):
        return net.MatMul(x, net.normal(WIDTH, WIDTH, scale=0.3))

    def heads():
        return net.Transpose(net.Reshape(layer(x), [0, 0, HEADS, HEAD_WIDTH]), perm=(0, 2, 1, 3))

    def named(name):
        net.nodes[-1].output[0] = name
        return name

    def cached(part):
        shape = ("batch", HEADS, "past", HEAD_WIDTH)
        net.Concat(net.input(np.float32(0), shape, f"past_key_values.0.{part}"), heads(), axis=2)
        return named(f"present.0.{part}")

    keys, values = cached("key"), cached("value")
    scores = net.Mul(net.MatMul(heads(), net.Transpose(keys, perm=(0, 1, 3, 2))), 0.2)
    places = net.Unsqueeze(net.CumSum(mask, 1), [1, 2])
    is_seen = net.LessOrEqual(net.Sub(places, 1), net.Unsqueeze(positions, [1, 3]))
    mixed = net.MatMul(net.Softmax(net.Where(is_seen, scores, -1e9)), values)
    x = layer(net.Add(x, net.Reshape(net.Transpose(mixed, perm=(0, 2, 1, 3)), [0, 0, WIDTH])))
    net.MatMul(net.Tanh(x), net.Transpose(table))
    return net.model(named("logits"), keys, values)


def feed_for(tokens):
    ids, empty = np.array([tokens]), np.zeros((1, HEADS, 0, HEAD_WIDTH), np.float32)
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(len(tokens))[None],
        **{f"past_key_values.0.{part}": empty for part in ("key", "value")},
    }


def greedy(prompt, count, seed=0):
    """By ONNX Runtime, with one pass over the whole text for each token."""
    run, tokens = reference_for(decoder(seed)), list(prompt)
    for _ in range(count):
        tokens.append(int(run(feed_for(tokens))["logits"][0, -1].argmax()))
    return tokens[len(prompt) :]


def tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    own = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(letters)}, []))
    own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = decoders.ByteLevel()
    own.add_special_tokens(["<s>", "</s>", "<end>"])
    own.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BEGIN)]
    )
    return own


def write_settings(path, **settings):
    """As an editor on Windows saves them."""
    path.write_text(json.dumps(settings, indent=1), encoding="utf-8-sig", newline="\r\n")


def write_tokenizer(folder, **settings):
    (folder / "tokenizer.json").write_text(tokenizer().to_str(), encoding="utf-8-sig")
    special = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    write_settings(folder / "tokenizer_config.json", **special | settings)


def write_folder(folder, seed=0):
    folder.mkdir(exist_ok=True)
    onnx.save(decoder(seed), folder / "model.onnx")
    write_settings(folder / "config.json", max_position_embeddings=CONTEXT)
    write_tokenizer(folder, chat_template=TEMPLATE)
    return folder
