"""What a compilation is asked for."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tilewright.errors import Error
from tilewright.target import Machine

if TYPE_CHECKING:
    from tilewright.compiler.choices import Choices
    from tilewright.compiler.crew import Crew

# Called with an activity, how many of its parts are done, and how many there are if that is known.
Progress = Callable[[str, int, int | None], None]

# The forms that code takes on its way through the compiler.
CODE_LEVELS = ("graph", "te", "loops", "ll", "asm", "cu", "ptx", "cl")


def _unreported(activity: str, done: int, total: int | None) -> None:
    pass


@dataclass(frozen=True)
class Options:
    machine: Machine
    opt_level: int = 3
    threads: int = 1
    precision: str | None = None
    choices: Choices | None = None  # of templates, where tuning has found better ones
    # Optimisations that are switched on or off, whatever the opt_level.
    switches: Mapping[str, bool] = field(default_factory=dict)
    # Schedules that were written for TVM count on LLVM to vectorise and unroll what they do not.
    leaves_vectors_to_llvm: bool = False
    symbol_prefix: str = ""
    crew: Crew | None = None  # processes that may be starting already
    progress: Progress = _unreported
    # The text of each of the `CODE_LEVELS` that is a key here is appended to its list.
    dumps: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.opt_level not in range(4):
            raise Error(f"opt_level must be 0, 1, 2 or 3, not {self.opt_level!r}.")
        if self.precision not in (None, "bf16", "fp16"):
            raise Error(
                f"The precision must be 'bf16', 'fp16' or left out, not {self.precision!r}."
            )
        gpu = self.machine.gpu
        if self.precision == "fp16" and not (gpu and gpu.kind == "cuda"):
            raise Error(
                "The precision 'fp16' needs tensor cores. Use the target 'cuda', or drop it."
            )
        if self.precision == "bf16" and gpu:
            raise Error("The precision 'bf16' is for CPUs. Drop it, or with CUDA use 'fp16'.")

    @property
    def identity(self) -> str:
        """All that the code depends on, apart from the model and the `choices`."""
        passes = self.opt_level, sorted(self.switches.items()), self.leaves_vectors_to_llvm
        return ascii((self.machine.identity, passes, self.precision, self.symbol_prefix))

    @property
    def optimisations(self) -> set[str]:
        from tilewright.graph.passes import LEVELS  # running a saved model needs no compiler

        return {name for name in LEVELS if self.switches.get(name, LEVELS[name] <= self.opt_level)}

    @property
    def is_narrowed(self) -> bool:
        """Whether a precision is asked for that the machine has."""
        return self.machine.has_bfloat16 if self.precision == "bf16" else bool(self.precision)

    def warn_of_missing_precision(self) -> None:
        if self.precision and not self.is_narrowed:
            # From one line, so that Python shows it once however many builds there are.
            message = f"The CPU, {self.machine.cpu}, has no bf16 instructions. Using float32."
            warnings.warn(message, stacklevel=1)

    @property
    def on_host(self) -> Options:
        """For what the target's back end leaves to the CPU."""
        precision = None if self.machine.gpu else self.precision
        return replace(self, machine=self.machine.host, precision=precision)

    def unobserved(self) -> Options:
        """For builds that come later, when nobody watches the progress or reads the dumps."""
        return replace(self, crew=None, progress=_unreported, dumps={})

    def dump(self, level: str, text: Callable[[], str]) -> None:
        if level in self.dumps:
            self.dumps[level].append(text())
