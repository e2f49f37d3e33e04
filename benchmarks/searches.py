"""How many trials each search needs: `python -m benchmarks.searches`.

Every config of a few kernels is measured once, and kept in benchmarks/models/exhaustive.jsonl;
delete that after changing a template. The searches then run on that table, with several seeds,
until they have a config within 3% of the best.
"""

import argparse
from contextlib import closing

import numpy as np

from benchmarks import store, zoo
from tilewright.compiler.options import Options
from tilewright.frontends.reading import bound_model
from tilewright.records.entries import Hardware, Timing, Trial
from tilewright.records.file import logging_to
from tilewright.target import Machine
from tilewright.tuner.bench import Effort
from tilewright.tuner.lab import Lab, Request, Workers
from tilewright.tuner.network import Network
from tilewright.tuner.search import Genetic, Guided, Random
from tilewright.tuner.session import DEAL
from tilewright.tuner.study import Study

TABLE = store.FOLDER / "exhaustive.jsonl"
# The first kernel of each model whose title starts so.
KERNELS = {
    "resnet18": ("convolution 1x56x56x64, 128x64x3x3", "convolution 1x14x14x256, 256x256x3x3"),
    "mobilenetv2": ("convolution 1x56x56x24, 144x24x1x1", "convolution 1x14x14x576, 96x576x1x1"),
    "minilm": ("matmul 1x128x1536", "matmul 1x128x384, 384x384"),
}
MARGIN = 1.03
EFFORT = Effort(seconds=0.06, least_turns=8, most_turns=60, hopeless=1.5)
# The least of many noisy times is too low, so the leaders are measured again for longer.
LEADERS, LEADERS_EFFORT = 40, Effort(seconds=0.4, least_turns=30, most_turns=600)


def chosen_tasks(options):
    for name, titles in KERNELS.items():
        feed = zoo.sample_inputs(name)
        shapes = {key: array.shape for key, array in feed.items()}
        network = Network(bound_model(zoo.model_path(name), None, shapes, None), options, feed)
        for title in titles:
            yield next(task for task in network.steps if task.title.startswith(title))


def exhaustive(task, space, lab, log):
    """Each config's time, as a multiple of the default's."""
    trials = {t.config: t for t in log.earlier.trials(lab.hardware) if t.task == task.entry.task}

    def measure(configs, effort):
        for start in range(0, len(configs), 32):
            for result in lab.measure([Request(task, c, effort) for c in configs[start:][:32]]):
                assert isinstance(result.trial.outcome, Timing), result.trial
                trials[result.trial.config] = result.trial
                log.append(result.trial)

    if missing := [config for config in space.configs if config not in trials]:
        measure([task.default], EFFORT)
        measure(missing, EFFORT)
        measure(sorted(trials, key=lambda c: trials[c].outcome.ratio)[:LEADERS], LEADERS_EFFORT)
    return [trials[c].outcome.ratio / trials[task.default].outcome.ratio for c in space.configs]


def tables(threads):
    options = Options(Machine("llvm"), threads=threads)
    with (
        closing(Workers(1)) as device,
        closing(Lab(device, options, 10)) as lab,
        logging_to(TABLE) as log,
    ):
        for task in chosen_tasks(options):
            space = task.space(options)
            yield task, space, exhaustive(task, space, lab, log)


def trials_needed(search, table, hardware):
    """For each task, while all are tuned together and in turn, as the kernels of a model are."""
    studies = {Study(task, lambda space=space: space): ratios for task, space, ratios in table}
    needed = {}
    while unfinished := [study for study in studies if study not in needed]:
        search.learn(list(studies))
        for study in unfinished:
            ratios = studies[study]
            for number in search.propose(study, DEAL):
                config = study.space.configs[number]
                study.add(Trial(study.task.entry.task, hardware, config, Timing(ratios[number], 1)))
                if ratios[number] <= MARGIN * min(ratios):
                    needed.setdefault(study, len(study.trials))
    return [needed[study] for study in studies]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    table = list(tables(arguments.threads))
    hardware = Hardware.of(Machine("llvm"), arguments.threads)
    means = [
        np.mean([trials_needed(kind(seed), table, hardware) for seed in range(count)], axis=0)
        for kind, count in ((Random, 200), (Genetic, arguments.seeds), (Guided, arguments.seeds))
    ]
    print("Mean trials until a config other than the default is within 3% of the best.\n")
    print("| Kernel | Configs | Within 3% | Random | Genetic | Guided |")
    print("|---|--:|--:|--:|--:|--:|")
    for (task, space, ratios), *row in zip(table, *means, strict=True):
        good = sum(ratio <= MARGIN * min(ratios) for ratio in ratios)
        print(f"| {task.title} | {len(space)} | {good} | {' | '.join(f'{n:.0f}' for n in row)} |")
    print(f"| All | | | {' | '.join(f'{column.sum():.0f}' for column in means)} |")
    print(f"\nThe guided search needs {means[2].sum() / means[0].sum():.2f} of random's trials.")


if __name__ == "__main__":
    main()
