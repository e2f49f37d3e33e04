"""The job that compares builds of a whole model. It runs in a worker process."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.compiler.options import Options
from tilewright.runtime.arguments import Value
from tilewright.runtime.executable import Executable
from tilewright.runtime.memory import Array
from tilewright.runtime.program import Program, shown
from tilewright.runtime.structures import flattened
from tilewright.tuner import bench, samples

# A model that runs longer than this pushes everything out of the caches by itself.
_BRIEF_SECONDS = 0.03
LEAST_ROUNDS, _MOST_ROUNDS = 8, 400


@dataclass(frozen=True, eq=False)
class Laps:
    """One program's times in a race."""

    totals: Array  # by round
    steps: Array  # by round and step
    complaint: str | None  # about its outputs, against those of the first program


def race(
    programs: list[Program], arrays: Sequence[Value], options: Options, seconds: float
) -> list[Laps]:
    """A worker's job: runs the programs in turn, so that a drift in speed affects all alike."""
    end = time.perf_counter() + seconds
    bench.check_hardware(options)
    executables = []
    while programs:  # one at a time, so that only one has its weights twice
        program = programs.pop(0).resident()
        executables.append(Executable(program, options.threads, options.machine.device))
    expected = _outputs(executables[0], arrays)
    is_rounded = bool(options.precision) or executables[0].program.uses_tensor_cores
    complaints = [_complaint(_outputs(e, arrays), expected, is_rounded) for e in executables]

    rounds: list[list[tuple[float, Array]]] = []
    while len(rounds) < LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < end):
        is_brief = not rounds or rounds[-1][0][0] < _BRIEF_SECONDS
        rounds.append([_lap(executable, arrays, is_brief) for executable in executables])
    return [
        Laps(np.array([lap[0] for lap in laps]), np.array([lap[1] for lap in laps]), complaint)
        for *laps, complaint in zip(*rounds, complaints, strict=True)
    ]


def _outputs(executable: Executable, arrays: Sequence[Value]) -> dict[str, Array]:
    results = executable.run(arrays)
    return flattened({i.name: results[i.name] for i in shown(executable.outputs, executable.state)})


def _complaint(
    outputs: Mapping[str, Array], expected: Mapping[str, Array], is_rounded: bool
) -> str | None:
    if other := sorted(outputs.keys() ^ expected.keys()):
        return f"Only one of them gives {other[0]!r}."
    for name, array in outputs.items():
        if complaint := samples.difference(array, expected[name], is_rounded):
            return f"Output {name!r}: {complaint}"
    return None


def _lap(executable: Executable, arrays: Sequence[Value], warms_up: bool) -> tuple[float, Array]:
    steps, is_on_gpu = np.zeros(len(executable.program.steps)), executable.device is not None
    if warms_up or is_on_gpu:
        executable.run(arrays, seconds=steps if is_on_gpu else None)
    start = time.perf_counter()
    executable.run(arrays, seconds=None if is_on_gpu else steps)  # a GPU is slowed by a profile
    return time.perf_counter() - start, steps
