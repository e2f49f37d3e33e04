"""Chooses, for each call, a module that is compiled for the weights that the call has.

Dynamo passes weights as inputs, and gives one graph to all the instances of a class. But only
constants are packed and folded. So each set of weights that lasts gets a module of its own, and
those that keep changing share one that takes them as inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.locks import new_lock
from tilewright.runtime.module import Module
from tilewright.torch_backend.snapshots import Snapshot, Weights

# So many sets are compiled at first sight: the first, and a checkpoint that is loaded over it.
_TRUSTED_SETS = 2
# The calls that any other must last.
_LEAST_PATIENCE, _MOST_PATIENCE = 4, 256
_MOST_SETS = 256


@dataclass
class _Version:
    module: Module | None = None
    calls: int = 0


class Versions:
    def __init__(self, compile_with: Callable[[Weights], Module]) -> None:
        """`compile_with` takes the weights that are to be constants."""
        self._compile_with = compile_with
        self._versions: dict[Snapshot, _Version] = {}
        self._last_compiled = Snapshot({})
        self._shared: tuple[Snapshot, Module] | None = None
        self._compiled_sets, self._patience = 0, _LEAST_PATIENCE
        self._choosing = new_lock()

    def module_for(self, weights: Weights) -> Module:
        with self._choosing:
            known = list(self._versions.items())  # a copy, since freeing a tensor may remove one
            matching = (entry for entry in known if entry[0].matches(weights))
            snapshot, version = next(matching, None) or self._new_version(weights)
            version.calls += 1
            is_lasting = self._compiled_sets < _TRUSTED_SETS or version.calls > self._patience
            if version.module is None and is_lasting:
                version.module = self._compile_with(weights)
                self._compiled_sets += 1
                self._last_compiled = snapshot
            return version.module or self._shared_module(weights)

    def _new_version(self, weights: Weights) -> tuple[Snapshot, _Version]:
        for age, snapshot in enumerate(reversed(list(self._versions)), 1):
            if age >= _MOST_SETS or snapshot.is_of_same_module(weights):
                self._forget(snapshot)
        snapshot = Snapshot(weights, self._forget)
        return snapshot, self._versions.setdefault(snapshot, _Version())

    def _forget(self, snapshot: Snapshot) -> None:
        """Weights that change at a steady pace never last twice as long as those before."""
        if version := self._versions.pop(snapshot, None):
            self._patience = min(max(self._patience, 2 * version.calls), _MOST_PATIENCE)

    def _shared_module(self, weights: Weights) -> Module:
        """It keeps as constants those that have not changed so far, until one of them does."""
        if self._shared is None or not self._shared[0].matches(weights):
            steady = {} if self._shared else self._last_compiled.unchanged(weights)
            self._shared = Snapshot(steady), self._compile_with(steady)
        return self._shared[1]
