"""Renders a conversation with a model's chat template, as transformers does, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tilewright.errors import Error
from tilewright.language.source import read_text
from tilewright.locks import cached_property

Messages = Sequence[Mapping[str, Any]]


class ChatTemplate:
    def __init__(self, text: str, special_tokens: Mapping[str, str]) -> None:
        self._text, self._special_tokens = text, special_tokens

    def render(self, messages: Messages) -> str:
        """The text up to where the assistant's answer begins."""
        try:
            # The sandbox would let a template call the methods of any other object.
            plain = json.loads(json.dumps([dict(message) for message in messages]))
            return self._compiled.render(
                self._special_tokens,
                messages=plain,
                tools=None,
                documents=None,
                add_generation_prompt=True,
            )
        except Exception as error:  # a template is a program, which may raise anything
            raise Error(f"The model's chat template fails on these messages: {error}") from None

    @cached_property
    def _compiled(self) -> Any:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_now)
        return environment.from_string(self._text)


def read_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    """`settings` are the tokenizer's, which may list several templates by name."""
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    match settings.get("chat_template"):
        case str(text):
            return text
        case list(entries):
            named = (entry for entry in entries if isinstance(entry, dict))
            return next((e.get("template") for e in named if e.get("name") == "default"), None)
    return None


class _GenerationTag(Extension):  # type: ignore[misc]
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = frozenset({"generation"})

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
