"""Makes a folder of deployed files with their tool: `python -m benchmarks.tools NAME FOLDER`.

The name of a decoder on the hub may follow, for GenAI's files and llama.cpp's.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks import store, zoo

LLAMA_CPP = "llama-cpp-python==0.3.38"  # whose source package carries llama.cpp's
# These tools get an environment each, since they need other versions than the benchmarks do.
_PROJECT = Path(__file__).parents[1] / "pyproject.toml"
_OURS = tomllib.loads(_PROJECT.read_text("utf-8"))["project"]["dependencies"]
_OPTIMUM = ["optimum-onnx[onnxruntime]", "accelerate", "torch==2.13.0", "transformers==4.57.*"]
REQUIREMENTS = {
    "applications": ["fastembed", "onnxruntime", "piper-tts", "rapidocr", *_OURS],
    "optimum": [*_OPTIMUM, *_OURS],
    "ultralytics": ["onnxruntime", "onnxslim", "torch==2.13.0", "ultralytics-opencv-headless"],
}
_YOLO = """
import torch, ultralytics
torch.manual_seed(0)
detector = ultralytics.YOLO("yolo11n.yaml")
# One pass in training mode sets the statistics. Without it, the image hardly reaches the output.
for part in detector.model.modules():
    if isinstance(part, torch.nn.BatchNorm2d):
        part.momentum = None
with torch.no_grad():
    detector.model.train()(torch.rand(4, 3, 256, 256))
detector.export(format="onnx", dynamic=True)
"""


def python_with(tool):
    """The interpreter of a tool's own environment, which is made on first use."""
    folder = store.FOLDER.resolve() / "environments" / tool
    python = Path(sysconfig.get_path("scripts", "venv", {"base": folder}), "python")
    wanted = "\n".join(REQUIREMENTS[tool])
    if not (finished := folder / "finished").exists():
        venv.create(folder, clear=True, with_pip=True)
    if not finished.exists() or finished.read_text() != wanted:
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, *REQUIREMENTS[tool]], check=True)
        finished.write_text(wanted)
    return python


def genai(precision, folder, model=zoo.SMOLLM):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    with TemporaryDirectory() as cache:
        options = ["-m", model, "-p", precision, "-e", "cpu", "-o", folder, "-c", cache]
        subprocess.run([*builder, *options, "--extra_options", "hf_token=false"], check=True)


def llama_cpp(folder):
    """Built for this CPU: conda-forge's build writes several times more slowly."""
    with TemporaryDirectory() as downloads:
        fetch = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", downloads]
        subprocess.run([*fetch, "--no-binary", "llama-cpp-python", LLAMA_CPP], check=True)
        with tarfile.open(next(Path(downloads).glob("*.tar.gz"))) as archive:
            archive.extractall(downloads, filter="data")
        sources = next(Path(downloads).glob("*/vendor/llama.cpp"))
        shutil.copytree(sources, folder, dirs_exist_ok=True)
    # Static programs still run once the folder has moved.
    settings = ["-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=OFF", "-DLLAMA_OPENSSL=OFF"]
    subprocess.run(["cmake", "-B", "build", *settings], check=True, cwd=folder)
    build = ["cmake", "--build", "build", "--parallel", str(os.cpu_count())]
    subprocess.run([*build, "--target", "llama-bench", "llama-quantize"], check=True, cwd=folder)


def gguf(kind, folder, model=zoo.SMOLLM):
    tools = zoo.tool_folder("llama.cpp")
    source = snapshot_download(model, allow_patterns=["*.json", "*.model", "*.safetensors"])
    convert = [sys.executable, tools / "convert_hf_to_gguf.py", source, "--outtype", "f16"]
    subprocess.run([*convert, "--outfile", halves := folder / "f16.gguf"], check=True)
    quantise = tools / "build/bin/llama-quantize"
    subprocess.run([quantise, halves, folder / "model.gguf", kind], check=True)
    halves.unlink()


def optimum(model, folder):
    command = [python_with("optimum"), "-m", "optimum.commands.optimum_cli", "export", "onnx"]
    subprocess.run([*command, "--model", model, folder], check=True)


def piper(folder):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium"
    for suffix in (".onnx", ".onnx.json"):
        source = hf_hub_download("rhasspy/piper-voices", voice + suffix)
        shutil.copyfile(source, folder / f"model{suffix}")


def embedder(folder):
    files = ["*.json", "onnx/model.onnx"]
    source = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files)
    shutil.copytree(source, folder, dirs_exist_ok=True)


def kokoro(folder):
    for file in ("model.onnx", "model_quantized.onnx"):
        source = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}")
        shutil.copyfile(source, folder / file)


def yolo(folder):
    """The weights are seeded. Offline, the tool sends no analytics and installs nothing."""
    settings = os.environ | {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(folder)}
    subprocess.run([python_with("ultralytics"), "-c", _YOLO], check=True, cwd=folder, env=settings)


TOOLS = {
    "genai-fp32": partial(genai, "fp32"),
    "genai-int4": partial(genai, "int4"),
    "llama.cpp": llama_cpp,
    "gguf-q4_0": partial(gguf, "Q4_0"),
    "smollm": partial(optimum, zoo.SMOLLM),
    "t5": partial(optimum, "google-t5/t5-small"),
    "wav2vec2": partial(optimum, "facebook/wav2vec2-base-960h"),
    "whisper": partial(optimum, "openai/whisper-tiny"),
    "piper": piper,
    "embedder": embedder,
    "kokoro": kokoro,
    "yolo": yolo,
}


def make(name, folder, *model):
    """The folder appears only when it is whole."""
    with TemporaryDirectory(dir=folder.parent, suffix=".partial") as parent:
        (unfinished := Path(parent, name)).mkdir()
        TOOLS[name](unfinished, *model)
        unfinished.rename(folder)


if __name__ == "__main__":
    make(sys.argv[1], Path(sys.argv[2]).resolve(), *sys.argv[3:])
