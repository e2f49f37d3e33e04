"""A decoder's folder: which of its files hold the model, and what its settings say."""

import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.files import reading, real_path

GENAI_SETTINGS = "genai_config.json"
# The first that a folder has is taken. optimum's merged decoder comes with its two halves.
_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx")
_CHECKPOINT_ENDINGS = (".safetensors", ".safetensors.index.json")
_DECODER_ENDINGS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
WANTED = (
    "Give a decoder such as Llama, Qwen or GPT-2: a folder or hub name of transformers' files, or "
    "a folder from optimum or ONNX Runtime GenAI's builder."
)


@dataclass(frozen=True)
class Source:
    folder: Path  # of the settings and the tokenizer
    files: tuple[Path, ...]  # one ONNX file, or those of a transformers checkpoint
    end_tokens: frozenset[int]
    context_length: int | None

    @property
    def is_onnx(self) -> bool:
        return self.files[0].suffix == ".onnx"


def read_source(path: Path) -> Source:
    """`path` is a folder, or an ONNX file in one."""
    if os.path.isdir(path):
        folder = real_path(path)
        files = [folder / name for name in _model_names(folder)]
    elif not os.path.exists(path):
        raise Error(f"There is no folder or file {path}. {WANTED}")
    elif path.suffix != ".onnx":
        raise Error(f"{path} is neither a folder nor an .onnx file. {WANTED}")
    else:
        # The file itself may be a link into the hub's cache, where nothing lies beside it.
        folder = real_path(path.parent)
        files = [folder / path.name]
    if folder.name == "onnx" and not (folder / "config.json").exists():
        folder = folder.parent
    config, generation = (read_settings(folder / f"{n}config.json") for n in ("", "generation_"))
    genai = _section(read_settings(folder / GENAI_SETTINGS), "model")
    check_is_decoder(config, str(path))
    config |= _section(config, "text_config")
    ends = (token for part in (config, generation, genai) for token in _end_tokens(part))
    return Source(folder, tuple(files), frozenset(ends), _context_length(config, genai))


def _model_names(folder: Path) -> list[str]:
    decoder = _section(_section(read_settings(folder / GENAI_SETTINGS), "model"), "decoder")
    if isinstance(name := decoder.get("filename"), str):
        return [name]
    paths = [*folder.glob("*"), *folder.glob("onnx/*")]
    return chosen_names([path.relative_to(folder).as_posix() for path in paths], str(folder))


def chosen_names(names: Collection[str], title: str) -> list[str]:
    """The model's own files, among those of a folder or a repository."""
    own = sorted(name for name in names if "/" not in name)
    graphs = [name for name in own if name.endswith(".onnx")]
    checkpoint = [name for name in own if name.endswith(_CHECKPOINT_ENDINGS)]
    if not graphs and checkpoint and "config.json" in own:
        return ["config.json", *checkpoint]
    graphs = graphs or sorted(n for n in names if n.startswith("onnx/") and n.endswith(".onnx"))
    usual = [name for wanted in _USUAL_NAMES for name in graphs if Path(name).name == wanted]
    if usual or len(graphs) == 1:
        return (usual or graphs)[:1]
    if graphs:
        raise Error(f"{title} holds several models: {', '.join(graphs)}. Add one to its name.")
    if any(name.startswith("pytorch_model") for name in own):
        raise Error(
            f"{title} has its weights in a pickle, which could run any code. Load it with "
            "transformers, and write it as safetensors with save_pretrained."
        )
    raise Error(f"{title} holds no .onnx file, nor config.json with .safetensors files. {WANTED}")


def check_is_decoder(config: dict[str, Any], title: str) -> None:
    """As far as the settings tell. The graph's inputs and outputs tell the rest."""
    classes = [str(name) for name in _listed(config.get("architectures"))]
    if config.get("is_encoder_decoder"):
        raise Error(f"{title} has an encoder too, so it is no plain decoder. {WANTED}")
    if classes and not any(name.endswith(_DECODER_ENDINGS) for name in classes):
        raise Error(f"{title} is a {classes[0]}, which is no decoder that writes text. {WANTED}")


def read_text(path: Path) -> str:
    """As a text editor shows it."""
    with reading(path) as file:
        content = file.read()
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text. Download or save it again.") from None


def read_settings(path: Path) -> dict[str, Any]:
    """A missing file sets nothing."""
    try:
        settings = json.loads(read_text(path)) if os.path.exists(path) else {}
    except ValueError as error:
        raise Error(f"{path} is not JSON ({error}). Download or save it again.") from None
    if not isinstance(settings, dict):
        raise Error(f"{path} holds no JSON object. Download or save it again.")
    return settings


def _section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := settings.get(key), dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _end_tokens(settings: dict[str, Any]) -> list[int]:
    return [token for token in _listed(settings.get("eos_token_id")) if isinstance(token, int)]


def _context_length(config: dict[str, Any], genai: dict[str, Any]) -> int | None:
    lengths = [genai.get("context_length"), *map(config.get, _CONTEXT_KEYS)]
    rotation = _section(config, "rope_scaling") | _section(config, "rope_parameters")
    if "long_factor" in rotation:
        # Past this length LongRoPE turns every key by other angles, so the cache would be void.
        lengths.insert(0, (rotation | config).get("original_max_position_embeddings"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), None)
