"""Continues a text greedily, with a key/value cache: `python examples/generate.py [PROMPT]`.

Needs `pip install onnxscript torch transformers`.
"""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tilewright as tw

NAME, NEW_TOKENS = "distilbert/distilgpt2", 30


class Step(torch.nn.Module):
    """From new tokens and the cache, the scores of the next token and the longer cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, past):
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(tokens, past_key_values=cache, logits_to_keep=1).logits
        present = [part for layer in cache.layers for part in (layer.keys, layer.values)]
        return {"logits": logits, "present": present}


tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
heads, width = model.config.n_head, model.config.n_embd // model.config.n_head
names = [f"past_{number}" for number in range(2 * model.config.n_layer)]

# Both lengths stay open, so one compile serves the prompt and every step after it.
module = tw.compile(
    Step(model),
    example_inputs=(torch.tensor([[0, 0]]), [torch.zeros(1, heads, 3, width) for _ in names]),
    shapes={"tokens": (1, -1), **dict.fromkeys(names, (1, heads, -1, width))},
)

prompt = " ".join(sys.argv[1:]) or "The best way to learn a language is"
tokens = tokenizer.encode(prompt)
fresh, cache = tokens, dict.fromkeys(names, np.zeros((1, heads, 0, width), np.float32))
for _ in range(NEW_TOKENS):
    logits, *present = module.run({"tokens": [fresh], **cache}).values()
    fresh, cache = [int(logits.argmax())], dict(zip(names, present, strict=True))
    tokens = tokens + fresh
    if fresh == [tokenizer.eos_token_id]:
        break
print(tokenizer.decode(tokens))
