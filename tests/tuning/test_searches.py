import math

import numpy as np
import pytest

from tilewright.records.entries import Config, Failure, Fault, Hardware, TaskEntry, Timing, Trial
from tilewright.tuner import samples
from tilewright.tuner.search import SEARCHES
from tilewright.tuner.study import Study
from tilewright.tuner.tasks import MOST_CONFIGS, TemplateTask


def new_study(**knobs):
    default = Config.of("t", {name: values[0] for name, values in knobs.items()})
    task = TemplateTask(TaskEntry("", {}, ()), "t", default, 1, None, b"", knobs)
    return Study(task, lambda: task.space(None))


def trials(search, study, outcome, others=()):
    while search.learn([study, *others]) or (numbers := search.propose(study, 4)):
        for number in numbers:
            config = study.space.configs[number]
            study.add(Trial("", Hardware("", "", 1), config, outcome(**dict(config.knobs))))
            yield number


@pytest.mark.parametrize("name", SEARCHES)
def test_each_config_is_tried_once(name):
    def outcome(a, b):
        return Failure(Fault.CRASH, "") if b is None else Timing(a + 1, 1)

    study = new_study(a=range(5), b=["x", None, (1, 2), 0.5, True])
    assert sorted(trials(SEARCHES[name](0), study, outcome)) == list(range(1, 25))


def bowl(a, b, c):
    return Timing(1 + sum(math.log2(v / best) ** 2 for v, best in ((a, 8), (b, 32), (c, 4))), 40)


def needed(name, seed, others=()):
    powers = [1 << shift for shift in range(8)]
    study = new_study(a=powers, b=powers, c=powers)
    for _ in trials(SEARCHES[name](seed), study, bowl, others):
        if study.bests[-1] == 1 / 40:
            return study
    raise AssertionError


def test_the_searches_that_learn_beat_chance():
    counts = {
        name: np.mean([len(needed(name, seed).trials) for seed in range(4)])
        for name in ("xgb", "ga")
    }
    assert max(counts.values()) < 256 / 2  # which random search needs on average


def test_the_cost_model_carries_over_between_tasks():
    first = needed("xgb", 0)
    assert len(needed("xgb", 1, [first]).trials) <= len(first.trials) / 3


def test_a_huge_space_is_sampled():
    space = new_study(**{f"knob{number}": range(30) for number in range(6)}).space
    assert MOST_CONFIGS * 0.99 < len(space) <= MOST_CONFIGS
    assert set(dict(space.configs[0].knobs).values()) == {0}


def test_the_check_finds_one_wrong_element_and_allows_rounding():
    expected = np.float32([[1, 0, np.nan], [np.inf, -300, 2]])
    assert samples.difference(expected * np.float32(1 + 1e-6), expected) is None
    for position, value in [((0, 0), 1.5), ((0, 2), 0), ((1, 0), 1e30), ((1, 2), np.nan)]:
        actual = expected.copy()
        actual[position] = value
        assert f"1 of 6 elements differ from the default's. The first, at {list(position)}" in (
            samples.difference(actual, expected)
        )
    assert samples.difference(np.int32(1000001), np.int32(1000000))
