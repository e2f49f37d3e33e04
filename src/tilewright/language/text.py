"""Between text and tokens: a model's tokenizer and chat template, and strings that end a text."""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from tilewright.errors import Error
from tilewright.language.source import read_settings, read_text
from tilewright.language.templates import ChatTemplate, Messages, read_template

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        content = read_text(path)
        try:
            self._own = tokenizers.Tokenizer.from_str(content)
        except Exception as error:  # it has no class of its own
            raise Error(f"{path} is damaged ({error}). Download or save it again.") from None
        self._own.no_truncation()
        self._own.no_padding()
        settings = read_settings(folder / "tokenizer_config.json")
        special = _special_tokens(read_settings(folder / "special_tokens_map.json"))
        special |= _special_tokens(settings)
        self.end_tokens = self.tokens_spelled([special.get("eos_token", "")])
        template = read_template(folder, settings)
        self.template = ChatTemplate(template, special) if template else None

    def tokens_spelled(self, words: Iterable[str]) -> set[int]:
        """Those of the words that are one token each."""
        tokens = (self._own.token_to_id(_checked(word)) for word in words)
        return {token for token in tokens if token is not None}

    def encode_text(self, text: str) -> list[int]:
        return self._own.encode(_checked(text)).ids

    def encode_chat(self, messages: Messages) -> list[int]:
        is_listed = isinstance(messages, Sequence) and len(messages) > 0
        if not is_listed or not all(map(_is_message, messages)):
            raise Error(
                "A prompt is a string, or a list of messages such as "
                '[{"role": "user", "content": "Hello"}].'
            )
        if self.template is None:
            raise Error("The model has no chat template. Give it a string to continue.")
        # The template writes any token that begins a text.
        text = _checked(self.template.render(messages))
        return self._own.encode(text, add_special_tokens=False).ids

    def text(
        self, tokens: Generator[int, None, None], stops: Collection[str], is_continuation: bool
    ) -> Generator[str, None, None]:
        with closing(tokens):
            yield from until(self.pieces(tokens, is_continuation), stops)

    def pieces(self, tokens: Iterable[int], is_continuation: bool) -> Iterator[str]:
        """Whole characters, as soon as their last token has come."""
        # SentencePiece drops the space before a text's first word, so a continuation needs one.
        before = self._own.encode("a", add_special_tokens=False).ids if is_continuation else []
        stream, pending = DecodeStream(before, skip_special_tokens=True), []
        for token in tokens:
            pending.append(token)
            try:
                piece = stream.step(self._own, token)
            except Exception:  # a stray byte has changed how those before it are decoded
                piece = self._own.decode(pending)
                stream = DecodeStream([token], skip_special_tokens=True)
            if piece:
                pending.clear()
                yield piece
        if rest := self._own.decode(pending).rstrip(_PART_OF_A_CHARACTER):
            yield rest


def until(pieces: Iterable[str], stops: Collection[str]) -> Iterator[str]:
    """The text before the first of the `stops`. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if places := [held.find(stop) for stop in stops if stop in held]:
            held = held[: min(places)]
            break
        starts = (n for n in range(len(held)) if any(s.startswith(held[n:]) for s in stops))
        if safe := next(starts, len(held)):
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and len(value) > 1


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each is written as its text, or as an object with that as its content."""
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {key: v.get("content") if isinstance(v, dict) else v for key, v in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(
            f"The text holds {text[error.start]!a}, which is no character. Give UTF-8."
        ) from None
    return text
