"""The benchmark models. Each is exported on first use, and kept in benchmarks/models."""

import numpy as np

from benchmarks import families, store

CNNS = ("resnet18", "resnet50", "mobilenetv2")
TRANSFORMERS = ("minilm", "bert", "vit", "distilgpt2")
CLASSICS = tuple(
    f"light_{name}"
    for name in [
        "bvlc_alexnet",
        "densenet121",
        "inception_v1",
        "inception_v2",
        "resnet50",
        "shufflenet",
        "squeezenet",
        "vgg19",
        "zfnet512",
    ]
)
OTHERS = ("unet", "tagger", "detector")
GROUPS = {"cnns": CNNS, "transformers": TRANSFORMERS, "classics": CLASSICS, "others": OTHERS}
GROUPS |= {"fitting": families.FITTING, "held-out": families.HELD_OUT}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM_FILES = {"minilm": "onnx/model.onnx", "minilm-int8": "onnx/model_quantized.onnx"}
# After ONNX Runtime's optimiser, and then its dynamic quantiser. Each with its plain counterpart.
OPTIMISED = {"minilm-optimised": "minilm", "minilm-optimised-int8": "minilm-dynamic-int8"}
DYNAMIC = {"minilm-optimised-int8": "minilm-optimised", "minilm-dynamic-int8": "minilm"}
# Each with the model that it was made from. int7 has 8-bit tensors, and weights of half the range.
INT8 = {"minilm-int8": "minilm", "resnet50-int8": "resnet50", "resnet50-int7": "resnet50"}
QUANTISED = INT8 | DYNAMIC

_MINILMS = (*MINILM_FILES, "minilm-int4", *OPTIMISED, *DYNAMIC)
_LENGTHS = dict.fromkeys((*_MINILMS, "bert"), 128) | {"distilgpt2": 64, "tagger": 64}
_SHARED_VOCABULARY = 30_000


def model_path(name, batch=1):
    """`batch` is a number, or "open". minilm is the hub's own file, whose sizes are all open."""
    return store.exported(name, "open" if name in _MINILMS else batch)


def tool_folder(name, model=SMOLLM):
    """What `benchmarks.tools` makes under that name. Some of its recipes take another model."""
    others = [model] * (model != SMOLLM)
    folder = store.FOLDER / "--".join([name, *others]).replace("/", "--")
    if not folder.exists():
        store.make("benchmarks.tools", name, folder, *others)
    return folder


def sample_inputs(name, batch=1, length=None):
    if name in families.NAMES:
        return families.sample_inputs(name, batch)
    random = np.random.default_rng(0)
    if name not in _LENGTHS:
        return {"pixel_values": random.standard_normal((batch, 3, 224, 224), np.float32)}
    tokens = random.integers(_SHARED_VOCABULARY, size=(batch, length or _LENGTHS[name]))
    feed = {"input_ids": tokens}
    if name in (*_MINILMS, "bert"):
        feed["attention_mask"] = np.ones_like(tokens)
    if name in _MINILMS:
        feed["token_type_ids"] = np.zeros_like(tokens)
    return feed
