"""Chooses the next token from its scores, by the rules that transformers has."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.locks import no_fork
from tilewright.runtime.memory import Array

# A running sum is slow, so a draw picks one group of this many tokens, and then one within it.
_GROUP = 256


def check_count(name: str, value: Any, least: int) -> None:
    if value is not None and not (isinstance(value, Integral) and int(value) >= least):
        raise Error(f"{name} must be a whole number from {least} up, not {value!r}.")


def _check_number(name: str, value: Any, is_allowed: Callable[[float], bool], bounds: str) -> None:
    if not (isinstance(value, Real) and math.isfinite(value) and is_allowed(float(value))):
        raise Error(f"{name} must be a number {bounds}, not {value!r}.")


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int | None
    top_p: float
    repetition_penalty: float
    seed: int | None

    def __post_init__(self) -> None:
        check_count("top_k", self.top_k, 1)
        check_count("seed", self.seed, 0)
        _check_number("temperature", self.temperature, lambda x: x >= 0, "from 0 up")
        _check_number("top_p", self.top_p, lambda x: 0 < x <= 1, "above 0 and at most 1")
        _check_number("repetition_penalty", self.repetition_penalty, lambda x: x > 0, "above 0")


class Sampler:
    """For one text, whose tokens it remembers."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling, self._seen = sampling, np.array(list(set(prompt)))
        with no_fork:  # NumPy imports its generators on first use
            self._random = np.random.default_rng(sampling.seed)

    @np.errstate(over="ignore", under="ignore")
    def choose(self, scores: Array) -> int:
        scores, sampling = scores.astype(np.float32, copy=False), self._sampling
        if (penalty := np.float32(sampling.repetition_penalty)) != 1:
            scores, seen = scores.copy(), scores[self._seen]
            scores[self._seen] = np.where(seen < 0, seen * penalty, seen / penalty)
        token = int(scores.argmax())  # which finds any NaN
        if not math.isfinite(best := scores[token]):
            raise Error(
                f"The model gave {best} as a score. Its weights are damaged, or overflow their "
                "type. Download it again, or use it in float32."
            )
        if temperature := np.float32(sampling.temperature):
            token = self._drawn(scores, best, temperature)
        if penalty != 1 and token not in self._seen:
            self._seen = np.append(self._seen, token)
        return token

    def _drawn(self, scores: Array, best: float, temperature: np.float32) -> int:
        top_k, top_p, tokens = self._sampling.top_k, self._sampling.top_p, None
        if top_k and top_k < len(scores):
            tokens = np.flatnonzero(scores >= np.partition(scores, -top_k)[-top_k])
            scores = scores[tokens]
        weights = np.exp((scores - best) / temperature)
        if top_p < 1:
            weights *= weights >= _least_in_nucleus(weights, top_p)
        start = _GROUP * self._place(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)))
        place = start + self._place(weights[start : start + _GROUP])
        return place if tokens is None else int(tokens[place])

    def _place(self, weights: Array) -> int:
        sums = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(sums, self._random.random() * sums[-1], side="right"))


def _least_in_nucleus(weights: Array, share: float) -> float:
    """The smallest among the fewest weights that make up `share` of the total."""
    total = float(weights.sum())
    # Those below this bound cannot make up the rest of the total, so they need no sorting.
    bound = min((1 - share) * total / len(weights), 1)
    falling = np.sort(weights[weights >= bound])[::-1]
    count = int(np.searchsorted(np.cumsum(falling, dtype=np.float64), share * total))
    return falling[min(count, len(falling) - 1)]
