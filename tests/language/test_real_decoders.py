"""Decoders of transformers and of other tools, against their own engines."""

import subprocess
import sys

import numpy as np
import pytest
from models import relative_error

import tilewright as tw
from benchmarks import deployed
from tilewright.language.context import Context

pytestmark = pytest.mark.full

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
TEXT = """The lighthouse stood on a rock two miles from the shore, and for most of the winter no \
boat could reach it. Its keeper rose before dawn, climbed the hundred and twelve steps to the \
lamp, and wrote the state of the wind and the sea in a large green book. Then he cleaned the \
glass, trimmed the wick, and went down to make his breakfast.

A compiler translates a program from one language into another. It first reads the text and \
builds a tree, then checks that the types agree, and finally writes instructions that the \
processor can run. Most of its time goes into making those instructions fast: it removes work \
whose result is never used, keeps values in registers, and arranges loops so that the data they \
need is already in the cache.

To make bread, mix flour, water, salt and a little yeast, and leave the dough in a warm place \
until it has doubled in size. Fold it a few times, shape it into a loaf, and let it rise again. \
Bake it in a very hot oven for about forty minutes. The loaf is done when it sounds hollow.

Rivers carry sand and clay from the mountains to the sea. Where the current slows, the heavier \
grains settle first, and over thousands of years they build wide and fertile plains. Many of the \
oldest cities in the world were founded on such land, because it was easy to farm and close to \
fresh water."""
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 101,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0),
}
WINDOWED = {"head_dim": 16, "sliding_window": 5}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": WINDOWED,
    "qwen2": {},
    "qwen3": {"head_dim": 24},
    "gemma": {"head_dim": 16},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 1.0},
    "gemma3_text": WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi": {},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 48},
    "gpt2": {},
}
PROMPT = [7, 100, 3, 55, 21, 8, 64]


def scores_along(model, tokens, start=1):
    """Those after each token from the `start`th on, through one stream."""
    context = Context(model._contexts._module)
    return np.stack([context.begin(tokens[:start]), *(context.extend([t]) for t in tokens[start:])])


def greedy_by_transformers(source, prompt, count):
    """The tokens, and the scores before each of them from one pass over the whole text."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )
    model.generation_config.eos_token_id = None
    text = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    with torch.no_grad():
        scores = model(text[:, :-1]).logits[0, len(prompt) - 1 :].numpy()
    return text[0, len(prompt) :].tolist(), scores


def save_tiny(family, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES.get(family, {}))
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)


def check_float(source, prompt, count):
    tokens, scores = greedy_by_transformers(source, prompt, count)
    model = tw.LanguageModel(source)
    assert list(model.tokens(prompt, max_tokens=count, stop=[])) == tokens
    text = prompt + tokens[:-1]
    assert relative_error(scores_along(model, text, len(prompt)), scores) < 1e-4
    assert relative_error(scores_along(model, text, len(text))[0], scores[-1]) < 1e-4
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_families_in_float32(family, tmp_path):
    save_tiny(family, tmp_path)
    program = check_float(tmp_path, PROMPT, 30)._contexts._module._compiled.program
    assert sum("attention" in step.operators for step in program.steps) == 2


@pytest.mark.parametrize(
    ("family", "weights", "most_error"),
    [
        ("llama", "int4", 0.5),
        ("qwen2", "int8", 0.05),
        ("gemma2", "int8", 0.05),
        ("gpt2", "int4", 0.5),
    ],
)
def test_tiny_families_with_quantised_weights(family, weights, most_error, tmp_path):
    """Random layers magnify their weights' errors of 8% and 0.5% about five times."""
    save_tiny(family, tmp_path)
    tokens, scores = greedy_by_transformers(tmp_path, PROMPT, 20)
    model = tw.LanguageModel(tmp_path, weights)
    error = relative_error(scores_along(model, PROMPT + tokens[:-1], len(PROMPT)), scores)
    assert 1e-3 < error < most_error
    steps = model._contexts._module._compiled.program.steps
    assert not any("matmul" in step.operators for step in steps)


@pytest.mark.parametrize("family", ["bert", "mamba"])
def test_checkpoints_without_a_plain_cache(family, tmp_path):
    save_tiny(family, tmp_path)
    with pytest.raises(tw.Error, match="does not run on a plain cache"):
        tw.LanguageModel(tmp_path)


def test_smollm_in_float32_for_200_steps():
    import transformers

    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(TEXT[:130])
    model = check_float(SMOLLM, prompt, 200)
    assert model._tokenizer.encode_text(TEXT[:130]) == prompt


def test_distilgpt2_continues_a_text():
    import transformers

    name, prompt = "distilbert/distilgpt2", "Once upon a time, a compiler"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens, _ = greedy_by_transformers(name, tokenizer.encode(prompt), 30)
    assert "".join(tw.LanguageModel(name).generate(prompt, max_tokens=30)) == tokenizer.decode(
        tokens
    )


@pytest.mark.parametrize(("name", "weights"), [("smollm", None), ("genai", "int4")])
def test_folders_of_other_tools_answer(name, weights):
    model = tw.LanguageModel(deployed.model_path(name).parent, weights)
    assert "Paris" in "".join(model.generate(QUESTION, max_tokens=20))


def test_the_command_answers_in_4_bits():
    command = [
        sys.executable,
        "-m",
        "tilewright",
        "generate",
        SMOLLM,
        QUESTION,
        "--weights",
        "int4",
    ]
    assert "Paris" in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def perplexity(scores, tokens):
    scores = scores.astype(np.float64)
    surprises = np.log(np.exp(scores).sum(1)) - scores[np.arange(len(tokens)), tokens]
    return np.exp(surprises.mean())


def test_perplexity_in_4_bits_is_that_of_genai():
    import onnxruntime_genai as genai

    folder = deployed.model_path("genai-int4").parent
    model, peer = tw.LanguageModel(folder), genai.Model(str(folder))
    tokens = model._tokenizer.encode_text(TEXT)
    generator, theirs = genai.Generator(peer, genai.GeneratorParams(peer)), []
    for token in tokens[:-1]:
        generator.append_tokens([token])
        theirs.append(generator.get_logits().ravel().copy())
    ours = perplexity(scores_along(model, tokens[:-1]), tokens[1:])
    assert ours == pytest.approx(perplexity(np.stack(theirs), tokens[1:]), rel=0.02)
