"""The OpenCL templates against one work-item for each output: `python -m benchmarks.opencl`."""

import argparse
import statistics
from functools import partial

from benchmarks import turns, zoo

# With no shared memory to count on, every operator gets the plain schedule.
PLAIN = "-max_shared_memory_per_block=0"


def job(name, target, device):
    import tilewright as tw

    feed = zoo.sample_inputs(name)
    shapes = {key: array.shape for key, array in feed.items()}
    module = tw.compile(zoo.model_path(name), target=target, device=device, shapes=shapes)
    return lambda: list(module.run(feed).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet18")
    parser.add_argument("--target", default="opencl -device=intel_graphics")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    targets = arguments.target, f"{arguments.target} {PLAIN}"
    jobs = [partial(job, arguments.model, target, arguments.device) for target in targets]
    results, (tiled, plain) = turns.race(jobs, turns=5)
    print(
        f"{statistics.median(tiled) * 1000:.1f} ms against {statistics.median(plain) * 1000:.1f}: "
        f"{turns.speedup(tiled, plain):.1f}x, error {turns.checked_error(*results):.0e}"
    )


if __name__ == "__main__":
    main()
