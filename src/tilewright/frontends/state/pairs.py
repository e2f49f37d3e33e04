"""Says which output each input of the state takes."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from tilewright.errors import Error
from tilewright.runtime.arguments import check_names

# What exporters add to a name to say that it is the state before a run, or after it.
_BEFORE = {"past", "in", "prev", "previous", "old", "init", "initial"}
_AFTER = {"present", "out", "output", "next", "new", "updated", "final", "n"}
# Without such a word, "image" and "output_image" would be a pair.
_STATE_NOUNS = {"state", "states", "cache", "caches", "memory", "mems", "hidden", "cell", "h", "c"}
_MOST_LISTED = 12

Pairs = Mapping[str, str] | str
_Words = tuple[str, ...]


def paired(state: Pairs, inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    """The output for each input of the state, in the order of the inputs."""
    if isinstance(state, str) and state == "auto":
        return _guessed(inputs, outputs)
    if not isinstance(state, Mapping) or not state:
        raise Error(f"state must be 'auto', or a dict from inputs to outputs, not {state!r}.")
    check_names(state, inputs, "input", "state")
    for name, count in Counter(map(str, state.values())).items():
        check_names({name: None}, outputs, "output", "state")
        if count > 1:
            raise Error(f"state gives the output {name!r} to {count} inputs. Give each its own.")
    return {name: str(state[name]) for name in inputs if name in state}


def _guessed(inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
    by_stem: dict[_Words, list[str]] = {}
    for output in outputs:
        for stem in _output_stems(_words(output)):
            by_stem.setdefault(stem, []).append(output)
    found = {}
    for name in inputs:
        matches = (by_stem[stem] for stem in _input_stems(_words(name)) if stem in by_stem)
        if len(candidates := next(matches, [])) == 1:
            found[name] = candidates[0]
    takers = Counter(found.values())
    if pairs := {name: output for name, output in found.items() if takers[output] == 1}:
        return pairs
    raise Error(
        f"state='auto' finds no pair among the inputs {_listed(inputs)} and the outputs "
        f"{_listed(outputs)}. Name them, as in state={{'input': 'output'}} or --state INPUT=OUTPUT."
    )


def _words(name: str) -> _Words:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    # "past_key_values.0.key" is "present.0.key" afterwards.
    return tuple(re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[._])key_values", "", spaced)))


def _input_stems(words: _Words) -> list[_Words]:
    """Likeliest first."""
    if (_BEFORE | _STATE_NOUNS).isdisjoint(words):
        return []
    stem = tuple(word for word in words if word not in {*_BEFORE, "input"})
    stems = [stem, stem[:-1]] if stem[-1:] == ("0",) else [stem]  # as in h0
    # An input that is called "in_0" is no state, but "past_0" is.
    stems = [each for each in stems if not all(map(str.isdigit, each))]
    return [("past", *stem), *stems] if "past" in words else stems


def _output_stems(words: _Words) -> set[_Words]:
    stem = tuple(word for word in words if word not in _AFTER | {"past"})
    if "present" in words or "past" in words:
        return {("past", *stem), stem}
    if words in (("hn",), ("cn",)):
        return {(words[0][0],)}
    return {stem} if stem != words else set()


def _listed(names: Sequence[str]) -> str:
    others = len(names) - _MOST_LISTED
    return f"{list(names[:_MOST_LISTED])}" + f" with {others} more" * (others > 0)
