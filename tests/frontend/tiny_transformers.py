"""Small transformers with random weights, as torch's two exporters write them."""

import numpy as np
import torch
import transformers

from benchmarks.export import MainOutput

VOCABULARY, HEADS, HEAD_WIDTH = 50, 4, 8
ENCODER = {
    "hidden_size": HEADS * HEAD_WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": 1,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
}
SETTINGS = {
    "bert": {"intermediate_size": 40},
    "distilbert": {"hidden_dim": 40},
    "vit": {"intermediate_size": 40, "image_size": 16, "patch_size": 4},
    "gpt2": {},
    "llama": {"intermediate_size": 40, "num_key_value_heads": 2},
}


class CachedDecoder(torch.nn.Module):
    """Takes each layer's keys and values so far. Gives the last logits, and the longer cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(
            input_ids,
            attention_mask=attention_mask,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        return result.logits, *(part for kept in cache.layers for part in (kept.keys, kept.values))


def sample(architecture, batch, length, past):
    """Every row but the first ends in padding."""
    random = np.random.default_rng(0)
    if architecture == "vit":
        return {"pixel_values": random.standard_normal((batch, 3, 16, 16), np.float32)}
    past = past if "cache" in architecture else 0
    mask = np.ones((batch, past + length), np.int64)
    mask[1:, past + length // 2 + 1 :] = 0
    feed = {"input_ids": random.integers(VOCABULARY, size=(batch, length)), "attention_mask": mask}
    if "cache" in architecture:
        shape = (batch, 2 if "llama" in architecture else HEADS, past, HEAD_WIDTH)
        feed |= {f"past_{n}": random.standard_normal(shape, np.float32) for n in range(2)}
    return feed


def export(architecture, attention, opset, path):
    """The TorchScript exporter writes the opsets before 18, and the present one the others."""
    torch.manual_seed(0)
    family, has_cache = architecture.split()[0], "cache" in architecture
    config = transformers.AutoConfig.for_model(family, **ENCODER, **SETTINGS[family])
    config.use_cache = has_cache
    is_decoder = family in ("gpt2", "llama")
    loader = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel
    model = loader.from_config(config, attn_implementation=attention)
    feed = sample(architecture, 2, 5, 3)
    known = {
        "pixel_values": {0: "batch"},
        "input_ids": {0: "batch", 1: "length"},
        "attention_mask": {0: "batch", 1: "total" if has_cache else "length"},
    }
    axes = {name: known.get(name, {0: "batch", 2: "past"}) for name in feed}
    tensors, sizes = tuple(map(torch.from_numpy, feed.values())), tuple(axes.values())
    if has_cache:
        module = CachedDecoder(model)
        tensors, sizes = (*tensors[:2], list(tensors[2:])), (*sizes[:2], list(sizes[2:]))
    else:
        module, sizes = MainOutput(model, list(feed)), (sizes,)
    if opset >= 18:
        options = {"dynamic_shapes": sizes, "external_data": False}
    else:
        options = {"dynamo": False, "dynamic_axes": axes}
    torch.onnx.export(
        module.eval(),
        tensors,
        path,
        input_names=list(feed),
        opset_version=opset,
        verbose=False,
        **options,
    )
