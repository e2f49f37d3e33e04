"""Models on the Hugging Face hub. A name is OWNER/MODEL, and may go on to a folder or a file."""

import glob
import os
import re
from pathlib import Path, PurePosixPath

from tilewright.errors import Error, missing_extra
from tilewright.language.source import (
    GENAI_SETTINGS,
    Source,
    check_is_decoder,
    chosen_names,
    read_settings,
    read_source,
)
from tilewright.locks import no_fork

_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(\w[\w.-]*(?:/\w[\w.-]*)*))?", re.ASCII)
_SETTINGS = (
    *("config.json", "generation_config.json", GENAI_SETTINGS, "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)


def is_hub_name(source: object) -> bool:
    return isinstance(source, str) and bool(_NAME.fullmatch(source)) and not os.path.exists(source)


class HubModel:
    def __init__(self, name: str) -> None:
        try:
            with no_fork:
                import huggingface_hub

                self._snapshot = huggingface_hub.snapshot_download
                self._list = huggingface_hub.list_repo_files
        except ImportError as error:
            need = f"{name} is no folder here, and looking for it on the hub"
            raise missing_extra(need, "generate", str(error)) from None
        parts = _NAME.fullmatch(name)
        assert parts
        self._name, self._repository, self._inner = name, parts[1], PurePosixPath(parts[2] or "")

    def local_copy(self) -> Source | None:
        """The revision that was last downloaded, which may lack some files. It needs no network."""
        try:
            root = self._snapshot(self._repository, local_files_only=True, ignore_patterns="*")
            return read_source(Path(root, self._inner))
        except (Error, OSError, ValueError):
            return None

    def downloaded(self) -> Source:
        """The newest revision, or the local copy if the hub does not answer."""
        try:
            return read_source(self._download())
        except Error:
            raise
        except Exception as error:  # the classes depend on which HTTP library the client uses
            if local := self.local_copy():
                return local
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise Error(
                f"{self._name} is no folder here, and the Hugging Face hub did not give it "
                f"({cause}). Check the name and the network. A gated model needs `hf auth login`."
            ) from None

    def _download(self) -> Path:
        """The settings come first, so that nobody waits for the weights of what is no decoder."""
        is_file = self._inner.suffix == ".onnx"
        folder = self._inner.parent if is_file else self._inner
        paths = map(PurePosixPath, self._list(self._repository))
        names = [str(path.relative_to(folder)) for path in paths if folder in path.parents]
        homes = [folder, folder.parent] if folder.name == "onnx" else [folder]
        settings = [home / name for home in homes for name in _SETTINGS]
        root = self._fetch(settings)
        for home in homes:
            check_is_decoder(read_settings(root / home / "config.json"), self._name)
        chosen = [self._inner.name] if is_file else chosen_names(names, self._name)
        # External data is named after its model: model.onnx.data, or model.onnx_data_1.
        wanted = [folder / name for name in names if name.startswith(tuple(chosen))]
        return self._fetch([*settings, *wanted]) / self._inner

    def _fetch(self, paths: list[PurePosixPath]) -> Path:
        patterns = [glob.escape(str(path)) for path in paths]
        return Path(self._snapshot(self._repository, allow_patterns=patterns))
