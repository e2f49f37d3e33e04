"""Applications of ONNX Runtime, which know nothing of Tilewright.

`python scripts.py NAME FOLDER RESULTS` does the work once for each line that it reads,
and answers with a line. The first results go to an .npz file. FOLDER has the model.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

SENTENCES = [
    "The lighthouse keeper climbed the stairs every evening.",
    "A compiler turns a model into code for one machine, and checks its work as it goes.",
    "Rain is expected on Thursday.",
    "She bought 12 apples, a loaf of bread and some cheese at the market by the river.",
]
PASSAGES = [" ".join((SENTENCES * 2)[n % 4 : n % 4 + 1 + n % 5]) for n in range(16)]


def fastembed(texts, folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    model = TextEmbedding(name, specific_model_path=str(folder))
    return lambda: [np.array(list(model.embed(texts)))]


def features(folder, **options):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = ORTModelForFeatureExtraction.from_pretrained(
        folder, subfolder="onnx", file_name="model.onnx", **options
    )
    encode = partial(tokenizer, SENTENCES, padding=True, return_tensors="pt")
    return lambda: [model(**encode()).last_hidden_state.numpy()]


def translation(folder, **options):
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = ORTModelForSeq2SeqLM.from_pretrained(folder, **options)
    encode = partial(tokenizer, f"translate English to German: {SENTENCES[3]}", return_tensors="pt")
    return lambda: [model.generate(**encode(), max_new_tokens=40).numpy()]


def piper(folder):
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(folder / "model.onnx")
    settings = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)  # or no two runs are alike
    text = " ".join(SENTENCES[:2])
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(text, settings)]


def rapidocr(_):
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page, reader = Image.new("RGB", (1024, 768), "white"), RapidOCR()
    for row, line in enumerate(SENTENCES * 2):
        font = ImageFont.load_default(22 + row % 2 * 2)
        ImageDraw.Draw(page).text((30, 40 + 85 * row), line, "black", font)

    def read():
        found = reader(page)
        return [np.array(found.txts), found.boxes, np.array(found.scores)]

    return read


SCRIPTS = {
    "fastembed-query": partial(fastembed, SENTENCES[:1]),
    "fastembed-passages": partial(fastembed, PASSAGES),
    "optimum-features": features,
    "optimum-generate": translation,
    "optimum-generate-bound": partial(translation, use_io_binding=True),
    "piper": piper,
    "rapidocr": rapidocr,
}

if __name__ == "__main__":
    name, folder, results = sys.argv[1:]
    answers, sys.stdout = sys.stdout, sys.stderr
    work = SCRIPTS[name](Path(folder))
    np.savez(results, *work())
    for _ in sys.stdin:
        work()
        print(file=answers, flush=True)
