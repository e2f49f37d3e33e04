"""Exports a decoder of transformers as one step over a key/value cache. It imports torch."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers

from tilewright.compiler.options import Progress
from tilewright.errors import Error
from tilewright.frontends.onnx.model import OnnxModel
from tilewright.frontends.torch import first_cause, read_module

_ADVICE = "If it is a decoder, export it with optimum or ONNX Runtime GenAI's builder."
_MOST_DRIFT = 1e-2  # far more than rounding causes


class Decoder(torch.nn.Module):  # type: ignore[misc]
    """From new tokens and the cache, the scores of the next token and the longer cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # transformers renamed this argument in the course of version 5.
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self.keyword = "cache" if is_renamed else "past_key_values"

    def forward(self, input_ids: Any, past: list[Any]) -> dict[str, Any]:
        # Without the model's settings every layer keeps all keys, and masks apply any window.
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids, use_cache=True, logits_to_keep=1, **{self.keyword: cache})
        present = [part for layer in cache.layers for part in (layer.keys, layer.values)]
        return {"logits": result.logits, "present": present}


def read_checkpoint(folder: Path, progress: Progress) -> OnnxModel:
    decoder = Decoder(_loaded(folder))
    _fix_rotations(decoder)
    progress("Exporting the model with torch", 0, None)
    past = _example_cache(decoder, folder)
    shapes = {f"past_{n}": (*part.shape[:2], -1, part.shape[3]) for n, part in enumerate(past)}
    examples = (torch.zeros(1, 2, dtype=torch.int64), past)
    try:
        return read_module(decoder, examples, {"input_ids": (1, -1), **shapes})
    except Error as error:  # whose advice is for those who wrote the module
        cause = first_cause(error.__context__ or error)
        raise Error(f"torch could not export {folder}: {cause} {_ADVICE}") from None


def _loaded(folder: Path) -> Any:
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",  # sdpa leaves out what it cannot say, such as soft caps
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    except Exception as error:  # each architecture and each reader has its own
        raise Error(
            f"transformers could not load {folder}: {first_cause(error)} It must be whole, not "
            "quantised, and of an architecture that this version of transformers has built in."
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise Error(f"{folder} lacks weights that a decoder needs, such as {missing[0]}.")
    return model


def _fix_rotations(decoder: Decoder) -> None:
    """Some rotary embeddings branch on the text's length, which torch cannot export. Within the
    source's `context_length` they all keep the frequencies that they start with."""
    for part in decoder.modules():
        if isinstance(getattr(part, "rope_type", None), str):
            part.rope_type = "default"


def _example_cache(decoder: Decoder, folder: Path) -> list[Any]:
    """Of three tokens, since torch would take a size of 0 or 1 to be fixed."""
    refusal, tokens = f"{folder} does not run on a plain cache of keys and values", torch.arange(5)
    try:
        with torch.no_grad():
            past = [part.contiguous() for part in decoder(tokens[None, :3], [])["present"]]
            in_steps = decoder(tokens[None, 3:], past)["logits"]
            at_once = decoder(tokens[None], [])["logits"]
    except Exception as error:
        raise Error(f"{refusal}: {first_cause(error)} {_ADVICE}") from None
    if not past or (in_steps - at_once).norm() > _MOST_DRIFT * at_once.norm():
        raise Error(f"{refusal}, since that changes its scores. {_ADVICE}")
    return past
