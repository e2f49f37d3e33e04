"""Finds the sentences nearest in meaning to a query: `python examples/search.py [QUERY]`.

Needs `pip install huggingface_hub tokenizers`.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilewright as tw

NAME = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The compiler turns a network into machine code.",
    "Knead the dough, let it rise, and bake it for forty minutes.",
    "The night train to Vienna leaves from platform nine.",
    "A kitten is asleep on the windowsill.",
    "Shares fell after the central bank raised interest rates.",
]

tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
tokenizer.enable_padding()  # to the longest text of each batch
# The file leaves the batch size and the length open, so one compile serves every call.
module = tw.compile(hf_hub_download(NAME, "onnx/model.onnx"))


def embed(texts):
    """A unit vector for each text: the direction of the sum over its tokens."""
    encodings = tokenizer.encode_batch(texts)
    tokens = np.array([encoding.ids for encoding in encodings])
    mask = np.array([encoding.attention_mask for encoding in encodings])
    inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
    vectors = (module.run(inputs)["last_hidden_state"] * mask[..., None]).sum(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


query = " ".join(sys.argv[1:]) or "How do I make bread?"
scores = embed(SENTENCES) @ embed([query])[0]
for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
    print(f"{score:5.2f}  {sentence}")
