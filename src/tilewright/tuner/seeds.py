"""The configs that earlier records suggest trying first."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilewright.compiler.options import Options
from tilewright.files import PathLike
from tilewright.records.autotvm import Knob, Record, is_autotvm_log, read_log
from tilewright.records.entries import Config, Timing, Trial
from tilewright.records.file import read_records
from tilewright.tuner.space import Space
from tilewright.tuner.study import Study
from tilewright.tuner.tasks import KernelTask

MOST_SEEDS = 8
# For each of our knobs, the splits of TVM's templates whose inner sizes give it. The first that
# a record has counts: that of the x86 convolution, the CUDA convolution, or the dense layer.
_COUNTERPARTS = {
    "tile_oc": ("tile_oc",),
    "tile_ow": ("tile_ow",),
    "tile_columns": ("tile_oc", "tile_f", "tile_x"),
    "tile_rows": ("tile_ow", "tile_y"),
    "tile_depth": ("tile_rc",),
}


def seed_from_file(studies: Iterable[Study], path: PathLike, options: Options) -> int:
    """From an AutoTVM log or our own records, of any hardware. Gives the number of seeds."""
    is_log, count = is_autotvm_log(path), 0
    records, entries = (read_log(path), ()) if is_log else ([], read_records(path).entries)
    trials = (entry for entry in entries if isinstance(entry, Trial))
    ratios = {trial: trial.outcome.ratio for trial in trials if isinstance(trial.outcome, Timing)}
    fastest_first = sorted(ratios, key=ratios.__getitem__)
    for study in studies:
        task, space = study.task, study.space
        if is_log and isinstance(task, KernelTask):
            study.seeds = seeds_from_log(records, task.tvm_workload(options), space)
        else:
            configs = (trial.config for trial in fastest_first if trial.task == task.entry.task)
            study.seeds = numbered(configs, space)
        count += len(study.seeds)
    return count


def seeds_from_log(
    records: Iterable[Record], workload: Sequence[Any] | None, space: Space
) -> list[int]:
    # TVM has several templates for one layer, which differ only in their names.
    fitting = (r for r in records if workload and r.workload[1:] == workload[1:] and not r.error_no)
    best = sorted(fitting, key=lambda record: record.rank)[: 2 * MOST_SEEDS]
    suggested = ([r.config] if r.comparison else _nearest(r.knobs, space) for r in best)
    return numbered((config for configs in suggested for config in configs), space)


def numbered(configs: Iterable[Config], space: Space) -> list[int]:
    numbers = dict.fromkeys(space.numbers.get(config) for config in configs)
    return [number for number in numbers if number][:MOST_SEEDS]


def _nearest(knobs: Iterable[Knob], space: Space) -> list[Config]:
    """For each of our templates, what but the default has the register tile most like theirs."""
    wanted = _translated({name: value for name, kind, value in knobs if kind == "sp"})
    changes = (space.genes != space.genes[0]).sum(axis=1)  # ties go to what is like the default

    def distance(number: int) -> tuple[float, int]:
        sizes = ((wanted.get(name), value) for name, value in space.configs[number].knobs)
        return sum(abs(math.log(a / b)) for a, b in sizes if a and b), changes[number]

    nearest: dict[str, Config] = {}
    for number in sorted(range(1, len(space)), key=distance) if wanted else ():
        nearest.setdefault(space.configs[number].template, space.configs[number])
    return list(nearest.values())


def _translated(splits: Mapping[str, Any]) -> dict[str, int]:
    tiles = {
        name: math.prod(sizes[1:])
        for name, sizes in splits.items()
        if isinstance(sizes, tuple) and all(isinstance(n, int) and 0 < n < 2**31 for n in sizes[1:])
    }
    return {
        knob: tiles[n] for knob, names in _COUNTERPARTS.items() for n in names[::-1] if n in tiles
    }
