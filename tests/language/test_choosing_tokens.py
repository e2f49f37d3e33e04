import numpy as np
import pytest

import tilewright as tw
from tilewright.language.sampling import Sampler, Sampling


def sampler(prompt=(0,), temperature=1, top_k=None, top_p=1, repetition_penalty=1, seed=0):
    return Sampler(Sampling(temperature, top_k, top_p, repetition_penalty, seed), prompt)


def probabilities(scores, temperature=1, top_k=None, top_p=1):
    order = np.argsort(-scores)[:top_k]
    weights = np.exp((scores[order] - scores.max()).astype(np.float64) / temperature)
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    result = np.zeros(len(scores))
    result[order] = weights / weights.sum()
    return result


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 3, "top_k": 7},
        {"top_p": 0.8},
        {"top_p": 1e-9},
        {"temperature": 2, "top_k": 20, "top_p": 0.6},
        {"top_k": 10_000},
    ],
    ids=str,
)
def test_draws_follow_the_probabilities(options):
    scores = 3 * np.random.default_rng(1).standard_normal(601, np.float32)
    scores[[0, 300, 600]] = -np.inf
    expected, own, count = probabilities(scores, **options), sampler(**options), 4000
    counts = np.bincount([own.choose(scores) for _ in range(count)], minlength=len(scores))
    assert not counts[expected == 0].any()
    assert counts[expected * count > 15].all()
    assert (abs(counts - count * expected) <= 4 * np.sqrt(count * expected) + 2).all()


@pytest.mark.parametrize("temperature", [0, 1e-60, 1e-40, 1e-3])
def test_the_coldest_draws_take_the_best(temperature):
    assert sampler(temperature=temperature).choose(np.float16([1, 30, -5, 29])) == 1


def test_the_penalty_falls_once_on_the_prompt_and_on_what_is_written():
    own = sampler([0, 0], temperature=0, repetition_penalty=2)
    scores = np.float32([8, 7, 5, 3])
    assert [own.choose(scores) for _ in range(4)] == [1, 2, 0, 0]
    assert own.choose(np.float32([-2, -9, -9, -3])) == 3
    assert scores.tolist() == [8, 7, 5, 3]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("scores", [[9, np.nan, 1], [1, np.inf, 1], [-np.inf] * 3])
def test_scores_that_are_no_numbers_are_refused(scores, temperature):
    with pytest.raises(tw.Error, match=r"gave (nan|-?inf) as a score"):
        sampler(temperature=temperature).choose(np.float32(scores))
