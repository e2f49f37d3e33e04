"""A decoder's stream, together with the tokens that its cache holds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tilewright.locks import new_lock
from tilewright.runtime.memory import Array
from tilewright.runtime.module import Module
from tilewright.runtime.stream import rewind

# Working memory grows with the tokens of one run, and longer runs are no faster.
CHUNK = 512


class Context:
    def __init__(self, module: Module) -> None:
        self._stream = module.stream()
        self._dtype = next(info.dtype for info in module.inputs if info.name == "input_ids")
        self._tokens: list[int] = []

    def begin(self, prompt: Sequence[int]) -> Array:
        """The scores after a prompt, of which only what the cache lacks is run."""
        # The last token always runs, since its scores are not kept.
        pairs = list(zip(self._tokens, prompt[:-1], strict=False))
        shared = next((n for n, (held, new) in enumerate(pairs) if held != new), len(pairs))
        if shared < len(self._tokens) and not rewind(self._stream, shared):
            self._stream.reset()
            shared = 0
        del self._tokens[shared:]
        for start in range(shared, len(prompt), CHUNK):
            scores = self.extend(prompt[start : start + CHUNK])
        return scores

    def extend(self, tokens: Sequence[int]) -> Array:
        """The scores after these further tokens."""
        outputs = self._stream.run({"input_ids": np.array([tokens], self._dtype)})
        self._tokens += tokens
        return outputs["logits"][0, -1]


class Contexts:
    """Lends each text a context of its own, and keeps the last one for the next text."""

    def __init__(self, module: Module) -> None:
        self._module, self._lending = module, new_lock()
        self._idle: Context | None = None

    @contextmanager
    def lent(self) -> Iterator[Context]:
        """One that an error or Ctrl-C has cut short is not kept: it may miscount its tokens."""
        with self._lending:
            idle, self._idle = self._idle, None
        context = idle or Context(self._module)
        try:
            yield context
        except GeneratorExit:  # its reader has had enough
            self._idle = context
            raise
        self._idle = context
