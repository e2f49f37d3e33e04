"""Streams give what ONNX Runtime gives when it is fed the state by hand."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import stateful_models as models
from models import assert_same, steps
from stateful_models import CASES, COUNTS, FIXED, GROWING, HEADS, SIZE, SWAPPED, WIDTH, ByHand

import tilewright as tw
from tilewright.compiler.driver import compile_model
from tilewright.compiler.options import Options
from tilewright.frontends.reading import bound_model
from tilewright.runtime.stream import rewind
from tilewright.target import Machine


@cache
def compiled(make):
    case = make()
    return case, tw.compile(case.model, state="auto")


@pytest.mark.parametrize("make", CASES)
def test_a_stream_carries_the_state(make):
    case, module = compiled(make)
    names = {info.name for info in module.inputs + module.outputs}
    assert names.isdisjoint([*case.pairs, *case.pairs.values(), "use_cache_branch"])
    ByHand(case, 3).check(module.stream(), *COUNTS)
    ByHand(case, 1).check(module.stream(), 1, 5, 2, 40, 1)
    for _ in range(2):
        ByHand(case, 2).check(module, 4)


@pytest.mark.parametrize(
    "make", [models.quantised, models.merged, models.circular, models.recurrent]
)
def test_a_saved_model_has_streams(make, tmp_path):
    case, module = compiled(make)
    module.save(tmp_path / "model.tw")
    for other in (tw.load(tmp_path / "model.tw"), pickle.loads(pickle.dumps(module))):
        assert (other.inputs, other.outputs) == (module.inputs, module.outputs)
        ByHand(case, 2).check(other.stream(), *COUNTS)


@pytest.mark.parametrize("make", [*GROWING, *FIXED, models.merged])
def test_no_step_copies_a_cache(make):
    case, module = compiled(make)
    writes = [step for step in steps(module) if step.operators[0].endswith("_rows")]
    assert len(writes) == len(case.pairs) + (make is models.merged)
    for step in steps(module):
        if step not in writes and step.shape[-1:] == (SIZE,):
            assert set(step.shape) <= {"batch", "count", "source", HEADS, SIZE}, step


def test_the_sides_of_a_merged_decoder_share_their_weights():
    weights = compiled(models.merged)[1]._compiled.program.weights
    assert len({weight.tobytes() for weight in weights}) == len(weights)


@pytest.mark.parametrize("make", [models.concatenating, models.grouped, models.recurrent])
def test_repeated_steps_take_the_shortcut(make, monkeypatch):
    case, module = compiled(make)
    stream, by_hand = module.stream(), ByHand(case, 1 if make is models.grouped else 2)
    by_hand.check(stream, 3, 2, 2)
    feed, expected = by_hand.step(2)
    with monkeypatch.context() as patch:
        patch.delattr("tilewright.runtime.executable.Executable.run")
        kept = stream.run({name: np.asfortranarray(x) for name, x in feed.items()})
        by_hand.check(stream, 2, 2, 2)
    assert_same(kept, expected)
    name, array = next(iter(feed.items()))
    with pytest.raises(tw.Error, match="must be"):
        stream.run({name: array.astype(np.float64)})
    by_hand.check(stream, 2, 2, 2, 1)


def test_only_quantised_weights_bring_a_cache_of_16_bits():
    for make, dtype in ((models.grouped, "float32"), (models.quantised, "float16")):
        assert {cache.dtype for cache in compiled(make)[1]._compiled.state.caches} == {dtype}


@pytest.mark.parametrize("make", [models.grouped, models.merged, models.circular, *SWAPPED])
def test_copies_go_their_own_ways_and_a_reset_starts_anew(make):
    case, module = compiled(make)
    stream, by_hand = module.stream(), ByHand(case, 2)
    ByHand(case, 1).check(stream.copy(), 2)
    by_hand.check(stream, 3, 1)
    other, fork = stream.copy(), copy.copy(by_hand)
    fork.state = dict(fork.state)
    for _ in range(3):
        by_hand.check(stream, 1)
        fork.check(other, 1)
    stream.reset()
    ByHand(case, 3).check(stream, 2, 1)
    fork.check(copy.deepcopy(other), 1)


def fail(stream, by_hand, past):
    """A run that fails at its end, after it has written its rows from `past` on."""
    feed = by_hand.case.feed(by_hand.random, by_hand.batch, past, 1)
    feed.pop("use_cache_branch", None)
    feed["input_ids"][-1] = WIDTH
    with pytest.raises(tw.Error, match="out of range"):
        stream.run(feed)


@pytest.mark.parametrize("make", [*GROWING, *FIXED, models.merged, models.sliding])
def test_a_failed_run_leaves_the_stream_as_it_was(make):
    case, module = compiled(make)
    stream, by_hand = module.stream(), ByHand(case, 2)
    fail(stream, ByHand(case, 3), 0)
    by_hand.check(stream, 2, 1, 1, 1)
    fail(stream, by_hand, 5)
    by_hand.check(stream, 1)
    if make not in (models.concatenating, models.merged):  # these cannot write over live rows
        for past in (2, 3):
            fail(stream, by_hand, past)
    by_hand.check(stream.copy(), 1, 1)


def test_an_interrupt_after_the_writes_leaves_the_stream_as_it_was(monkeypatch):
    case, module = compiled(models.circular)
    stream, by_hand = module.stream(), ByHand(case, 2)
    by_hand.check(stream, 40)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tilewright.runtime.store.Store.advance", interrupt)
        stream.run(case.feed(by_hand.random, 2, 40, 9))
    by_hand.check(stream, 1, 1)


def test_sequences_of_different_lengths_share_a_batch():
    case, module = compiled(models.grouped)
    stream, by_hand = module.stream(), ByHand(case, 2)
    mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    for count in (4, 1, 1, 1):
        feed = case.feed(by_hand.random, 2, mask.shape[1] - count, count) | {"attention_mask": mask}
        expected = by_hand.run(feed | by_hand.state)
        by_hand.state = {name: expected.pop(output) for name, output in case.pairs.items()}
        assert_same(stream.run(feed), expected)
        mask = np.pad(mask, ((0, 0), (0, 1)))
        mask[range(2), mask.sum(1)] = 1


@pytest.mark.parametrize("make", [models.concatenating, models.quantised, models.merged])
def test_rewinding_forgets_the_last_rows(make):
    case, module = compiled(make)
    stream, by_hand = module.stream(), ByHand(case, 1)
    by_hand.check(stream, 4)
    earlier = dict(by_hand.state)
    by_hand.check(stream, 1, 1, 1)
    assert not rewind(stream, 8) and rewind(stream, 7) and rewind(stream, 4)
    by_hand.state, by_hand.length = earlier, 4
    by_hand.check(stream, 1, 3)
    assert rewind(stream, 0)
    ByHand(case, 2).check(stream, 2)


@pytest.mark.parametrize("make", [models.scattering, models.sliding])
def test_other_state_cannot_be_rewound(make):
    case, module = compiled(make)
    stream, by_hand = module.stream(), ByHand(case, 1)
    by_hand.check(stream, 4)
    assert not rewind(stream, 1)
    by_hand.check(stream, 1)


@pytest.mark.parametrize("make", [models.grouped, models.merged])
def test_scores_for_the_last_position_only(make):
    case = make()
    options = Options(Machine("llvm"))
    model = bound_model(case.model, None, None, None, case.pairs)
    model = replace(model, is_last_position_only=True)
    stream, by_hand = tw.Module(compile_model(model, options)).stream(), ByHand(case, 1)
    for count in (5, 1, 3):
        feed, expected = by_hand.step(count)
        assert_same(stream.run(feed), {"logits": expected["logits"][:, -1:]})


@pytest.mark.parametrize("make", [models.grouped, models.recurrent])
def test_streams_run_on_several_threads(make):
    case, module = compiled(make)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: ByHand(case, n).check(module.stream(), *COUNTS), range(1, 5)))


def test_threads_take_turns_on_one_stream():
    _, module = compiled(models.grouped)
    feed, shared, alone = {"input_ids": [[3]]}, module.stream(), module.stream()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(shared.run, [feed] * 100))
    *_, expected = map(alone.run, [feed] * 101)
    assert_same(shared.run(feed), expected, 0)
