"""A model that was found in the cache, and runs without the compiler for as long as it can."""

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from tilewright.locks import new_lock
from tilewright.runtime.arguments import Value
from tilewright.runtime.compiled import CompiledModel
from tilewright.runtime.executable import Executable
from tilewright.runtime.program import Program, TensorInfo, UnmetRequirement
from tilewright.runtime.store import Store


class Kept:
    """`loaded` serves until a run needs a further program. From then on `revive`'s result does."""

    def __init__(
        self,
        loaded: CompiledModel,
        overridable: tuple[TensorInfo, ...],
        has_guesses: bool,
        revive: Callable[[], CompiledModel],
    ) -> None:
        self.inputs, self.outputs, self.state = loaded.inputs, loaded.outputs, loaded.state
        self.overridable, self.has_fallback = overridable, has_guesses or loaded.has_fallback
        self._serving, self._reviving = loaded, new_lock()
        self._revive: Callable[[], CompiledModel] | None = revive

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._revived().__reduce__()

    @property
    def program(self) -> Program:
        return self._serving.program

    @property
    def first_executable(self) -> Executable | None:
        return self._serving.first_executable

    def whole_program(self) -> Program:
        is_whole = not self.overridable and (self.program.fallback or not self.has_fallback)
        return self.program if is_whole else self._revived().whole_program()

    def overriding(self, names: Set[str]) -> tuple[CompiledModel, Mapping[str, Any]]:
        return self._revived().overriding(names)

    def run(
        self,
        arrays: Sequence[Value],
        out: Mapping[str, Any] | None = None,
        turn: int | None = None,
        store: Store | None = None,
    ) -> dict[str, Any]:
        if self._revive:
            with suppress(UnmetRequirement):
                return self._serving.run(arrays, out, turn, store)
        return self._revived().run(arrays, out, turn, store)

    def for_arrays(self, arrays: Sequence[Value]) -> Executable:
        if self._revive:
            with suppress(UnmetRequirement):
                return self._serving.for_arrays(arrays)
        return self._revived().for_arrays(arrays)

    def _revived(self) -> CompiledModel:
        with self._reviving:
            if self._revive:
                self._serving = self._revive()
                self._revive = None
        return self._serving
