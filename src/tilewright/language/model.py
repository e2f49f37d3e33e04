"""The language model that users hold."""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Generator, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from tilewright.errors import Error, missing_extra
from tilewright.files import PathLike
from tilewright.language.context import Contexts
from tilewright.language.sampling import Sampler, Sampling, check_count
from tilewright.locks import no_fork
from tilewright.runtime.module import Module
from tilewright.runtime.pool import thread_count
from tilewright.runtime.versions import runnable
from tilewright.target import Machine, Target

if TYPE_CHECKING:
    from tilewright.compiler.options import Progress
    from tilewright.language.text import Tokenizer


class LanguageModel:
    """A compiled decoder with its tokenizer. Several threads may generate with it at once.

    Args:
        source: A folder from optimum or ONNX Runtime GenAI's builder, an ONNX file in one, a
            folder of transformers' files, or the name of any of these on the Hugging Face hub.
        weights: "int8" or "int4" quantises a float model.
        threads: The default is one for each physical core that the process may use.
        target: As for `compile`.
        device: Which GPU, by its number or a part of its name.
    """

    def __init__(
        self,
        source: PathLike,
        weights: str | None = None,
        threads: int | None = None,
        *,
        target: str | Target = "llvm",
        device: int | str | None = None,
    ) -> None:
        # Imported here, so that only those who generate text pay for it.
        with no_fork:
            from tilewright.language import store

        if not isinstance(source, str | os.PathLike):
            raise Error(f"A language model is a path or a hub name, not {type(source).__name__}.")
        if weights not in (None, "int8", "int4"):
            raise Error(f"The weights must be 'int8', 'int4' or left out, not {weights!r}.")
        threads, tokenizer_class = thread_count(threads), _tokenizer_class()
        order, program = store.find(source, weights, Machine(target, device))
        self._source, folder = order.source, order.source.folder
        self._tokenizer = tokenizer_class(folder) if (folder / "tokenizer.json").exists() else None
        compiled = runnable(program or store.new_program(order, self._watcher), threads, device)
        compiled.link()
        module = Module(compiled)
        self._contexts = Contexts(module)
        self._vocabulary = int(next(o.shape[-1] for o in module.outputs if o.name == "logits"))

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        repetition_penalty: float = 1,
        seed: int | None = None,
        stop: str | Iterable[str | int] | None = None,
        raw: bool = False,
    ) -> Generator[str, None, None]:
        """The answer, in pieces as it is written. `tokens` describes the other arguments.

        Args:
            prompt: Messages with a "role" and a "content". A string is a user's message if the
                model has a chat template, and otherwise a text to continue.
            stop: Strings end the text, as do the model's own end tokens. Token ids, or an empty
                list, take the place of those.
            raw: Continue a string as it is, without the chat template.
        """
        if (tokenizer := self._tokenizer) is None:
            raise Error(
                f"{self._source.folder} has no tokenizer.json. Write one there with "
                "save_pretrained of transformers' tokenizer, or pass token ids to `tokens`."
            )
        if isinstance(prompt, str) and self._is_for_chat and not raw:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            token_ids = tokenizer.encode_text(prompt)
        elif raw:
            raise Error(f"With raw=True the prompt is a string, not {type(prompt).__name__}.")
        else:
            token_ids = tokenizer.encode_chat(prompt)
        strings, ends = self._stops(stop, tokenizer)
        sampling = Sampling(temperature, top_k, top_p, repetition_penalty, seed)
        tokens = self._checked_tokens(token_ids, max_tokens, sampling, ends)
        return tokenizer.text(tokens, strings, is_continuation=isinstance(prompt, str))

    def tokens(
        self,
        token_ids: Iterable[int],
        *,
        max_tokens: int | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float = 1,
        repetition_penalty: float = 1,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
    ) -> Generator[int, None, None]:
        """The tokens that follow `token_ids`, one at a time.

        Args:
            max_tokens: The default is as many as the model's context has room for.
            temperature: Divides the scores before a token is drawn. At 0 the best one is taken.
            top_k: Draw only among this many of the best.
            top_p: Draw only among the fewest whose probabilities add up to this.
            repetition_penalty: Above 1, it makes the tokens that the text has less likely.
            seed: Makes the draws repeatable.
            stop: Tokens that end the text, and are left out. The default is the model's own.
        """
        sampling = Sampling(temperature, top_k, top_p, repetition_penalty, seed)
        ends = self._end_tokens if stop is None else set(_integers(stop, "stop"))
        return self._checked_tokens(_integers(token_ids, "The prompt"), max_tokens, sampling, ends)

    def __repr__(self) -> str:
        return f"<LanguageModel {self._source.folder}>"

    @staticmethod
    def _watcher() -> AbstractContextManager[Progress]:
        """What hears of the first start's progress."""
        return nullcontext(lambda *_: None)

    @property
    def _is_for_chat(self) -> bool:
        return bool(self._tokenizer and self._tokenizer.template)

    @property
    def _end_tokens(self) -> Set[int]:
        return self._source.end_tokens.union(self._tokenizer.end_tokens if self._tokenizer else ())

    def _stops(self, stop: Any, tokenizer: Tokenizer) -> tuple[list[str], Set[int]]:
        if stop is None:
            return [], self._end_tokens
        stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        strings = [item for item in stops if isinstance(item, str)]
        if "" in strings:
            raise Error("An empty string in stop would end every text at once. Take it out.")
        ends = set(_integers([item for item in stops if not isinstance(item, str)], "stop"))
        ends = ends.union(self._end_tokens if strings and not ends else ())
        # Special tokens never show in the text, so those are told by their ids.
        return strings, ends | tokenizer.tokens_spelled(strings)

    def _checked_tokens(
        self, prompt: list[int], max_tokens: int | None, sampling: Sampling, ends: Set[int]
    ) -> Generator[int, None, None]:
        """No generator itself, so that a mistake is raised where it was made."""
        check_count("max_tokens", max_tokens, 0)
        if not prompt:
            raise Error("The prompt is empty. Give the model at least one token to continue.")
        if strays := [token for token in prompt if not 0 <= token < self._vocabulary]:
            raise Error(f"The model has tokens from 0 to {self._vocabulary - 1}, not {strays[0]}.")
        self._check_room(len(prompt))
        if max_tokens is None and self._source.context_length:
            max_tokens = self._source.context_length - len(prompt)
        return self._written(prompt, max_tokens, Sampler(sampling, prompt), ends)

    def _written(
        self, prompt: list[int], max_tokens: int | None, sampler: Sampler, ends: Set[int]
    ) -> Generator[int, None, None]:
        with self._contexts.lent() as context:
            token = None
            for count in itertools.count() if max_tokens is None else range(max_tokens):
                self._check_room(len(prompt) + count)
                scores = context.begin(prompt) if token is None else context.extend([token])
                if (token := sampler.choose(scores)) in ends:
                    break
                yield token

    def _check_room(self, length: int) -> None:
        if (most := self._source.context_length) and length >= most:
            raise Error(
                f"The text has {length} tokens, which leaves no room for another in the model's "
                f"context of {most}. Shorten it, or ask for fewer tokens."
            )


def _tokenizer_class() -> type[Tokenizer]:
    try:
        with no_fork:
            from tilewright.language.text import Tokenizer
    except ImportError as error:
        raise missing_extra("Generating text", "generate", str(error)) from None
    return Tokenizer


def _integers(values: Any, name: str) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError as error:
        raise Error(f"{name} must be a flat list of token ids: {error}.") from None
