"""`tilewright demo`."""

import time

import numpy as np

from tilewright import console
from tilewright.cli import options, timing
from tilewright.cli.run import print_largest
from tilewright.runtime.module import Module


def demo(
    target: options.Target = None, device: options.Device = None, threads: options.Threads = None
) -> None:
    """Build ResNet-18 with seeded weights, then compile, run and time it. Needs no network."""
    from tilewright.cli.resnet import IMAGE_SHAPE, seeded_resnet18  # loads ONNX, which is slow

    model = seeded_resnet18()
    start = time.perf_counter()
    compiled = options.Flags(target, device=device, threads=threads).compiled(model)
    console.say(
        f"Compiled ResNet-18 to {len(compiled.program.steps)} kernel calls "
        f"in {time.perf_counter() - start:.1f} s."
    )
    module = Module(compiled)
    feed = {"image": np.random.default_rng(0).standard_normal(IMAGE_SHAPE, np.float32)}
    console.say("The five likeliest classes for a random image, with random weights:")
    print_largest(module.run(feed)["probabilities"], 5)
    console.say(timing.time_summary(lambda: module.run(feed)))
    console.say("Next, try your own model: tilewright run model.onnx --print-time --profile")
