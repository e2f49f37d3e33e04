"""On a machine with an NVIDIA GPU: `python -m benchmarks.cuda`. It needs no network.

Runs the CUDA tests, under compute-sanitizer if that is installed. Then times seeded networks at
batch 1 against PyTorch, with inputs and outputs that stay on the GPU.
"""

import argparse
import copy
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import tilewright as tw
from benchmarks import export, turns

MOST_ERROR = {None: 1e-4, "fp16": 1e-2}
ROUNDS, CALLS = 20, 20


def networks():
    torch.manual_seed(0)
    image, tokens = torch.randn(1, 3, 224, 224), torch.randint(30_000, (1, 128))
    resnet50 = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    bert = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
    yield "resnet18", export.untrained_resnet18(), image
    yield "resnet50", resnet50, image
    yield "bert", bert, tokens


def run_tests():
    tests = Path(__file__).parent.parent / "tests/gpu"
    command = [sys.executable, "-m", "pytest", "-q", tests, "-k", "cuda"]
    prefixes = [[]]
    if sanitizer := shutil.which("compute-sanitizer"):
        prefixes += [
            [sanitizer, "--tool", tool, "--error-exitcode", "1"]
            for tool in ("memcheck", "racecheck")
        ]
    else:
        print("compute-sanitizer is not on the PATH, so the tests run without it.")
    if any(subprocess.run([*prefix, *command]).returncode for prefix in prefixes):
        raise SystemExit("The tests failed.")


def seconds(run):
    """The latency of one call, with the wait for its result."""
    start = time.perf_counter()
    for _ in range(CALLS):
        run()
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / CALLS


@torch.no_grad()
def compare(name, network, example, precision):
    expected = network(example)
    module = tw.compile(network, example_inputs=example, target="cuda", precision=precision)
    (input_info,), (output_info,) = module.inputs, module.outputs
    feed, out = {input_info.name: example.cuda()}, {output_info.name: expected.cuda().zero_()}
    module.run(feed, out=out)
    error = float((out[output_info.name].cpu() - expected).norm() / expected.norm())
    if not error <= MOST_ERROR[precision]:
        raise SystemExit(f"{name} is off by {error:.1e}.")
    dtype = torch.float16 if precision else torch.float32
    eager = copy.deepcopy(network).to("cuda", dtype)
    given = example.to("cuda", dtype if example.is_floating_point() else None)
    compiled = torch.compile(eager, mode="reduce-overhead")
    runs = [lambda: module.run(feed, out=out), lambda: eager(given), lambda: compiled(given)]
    _, *rounds = ([seconds(run) for run in runs] for _ in range(1 + ROUNDS))
    ours, *peers = np.array(rounds).T
    times = " | ".join(f"{statistics.median(t) * 1000:.3f}" for t in (ours, *peers))
    ratios = " | ".join(f"{turns.speedup(ours, peer):.2f}x" for peer in peers)
    print(f"| {name} | {precision or 'fp32'} | {times} | {ratios} | {error:.0e} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit(
            "PyTorch sees no NVIDIA GPU. Check the driver, and install its CUDA build."
        )
    if not arguments.no_tests:
        run_tests()
    # TF32 is another precision, which cuDNN would otherwise choose by itself.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    print(f"\n{torch.cuda.get_device_name()}, batch 1, milliseconds.\n")
    print(
        "| Model | Precision | Tilewright | Eager | Compiled | Against eager | Compiled | Error |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name, network, example in networks():
        for precision in MOST_ERROR:
            compare(name, export.MainOutput(network, ["x"]).eval(), example, precision)


if __name__ == "__main__":
    main()
