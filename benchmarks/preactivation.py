"""The facade's ResNet-18 against the same network in ONNX Runtime.

Usage: python -m benchmarks.preactivation
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import engines, turns

THREADS = 2


def workload():
    """TVM's testing network, with statistics that are not the identity."""
    from tilewright.tvm.relay import testing

    module, params = testing.resnet.get_workload()
    random, arrays = np.random.default_rng(0), {name: a.numpy() for name, a in params.items()}
    for name, array in arrays.items():
        if name.endswith(("gamma", "var")):
            array[...] = random.uniform(0.5, 1.5, array.shape)
        elif name.endswith(("beta", "mean", "bias")):
            array[...] = random.normal(0, 0.2, array.shape)
    return module, arrays


def in_torch(params):
    """Written from the network's description, and sharing nothing with the Relay version."""
    import torch
    from torch.nn import functional

    weights = {name: torch.tensor(array) for name, array in params.items()}

    def norm(x, name):
        roles = ("moving_mean", "moving_var", "gamma", "beta")
        mean, variance, gamma, beta = (weights[f"{name}_{role}"] for role in roles)
        gamma = torch.ones_like(gamma) if name == "bn_data" else gamma
        return functional.batch_norm(x, mean, variance, gamma, beta, eps=2e-5)

    def convolve(x, name, stride=1):
        filters = weights[f"{name}_weight"]
        return functional.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)

    class Network(torch.nn.Module):
        def forward(self, data):
            x = norm(convolve(norm(data, "bn_data"), "conv0", 2), "bn0").relu()
            x = functional.max_pool2d(x, 3, 2, 1)
            for stage, unit in np.ndindex(4, 2):
                name, stride = f"stage{stage + 1}_unit{unit + 1}", 2 if stage and not unit else 1
                active = norm(x, f"{name}_bn1").relu()
                y = norm(convolve(active, f"{name}_conv1", stride), f"{name}_bn2").relu()
                x = convolve(y, f"{name}_conv2") + (
                    x if unit else convolve(active, f"{name}_sc", stride)
                )
            x = functional.adaptive_avg_pool2d(norm(x, "bn1").relu(), 1).flatten(1)
            return functional.linear(x, weights["fc1_weight"], weights["fc1_bias"]).softmax(-1)

    return Network().eval()


def through_the_facade(data):
    import os

    from tilewright import tvm
    from tilewright.tvm import relay

    os.environ["TVM_NUM_THREADS"] = str(THREADS)
    module, params = workload()
    with tvm.transform.PassContext(opt_level=3):
        executor = relay.build(module, "llvm", params=params)["default"](tvm.cpu())

    def run():
        executor.set_input("data", data)
        executor.run()
        return [executor.get_output(0).numpy()]

    return run


def in_onnxruntime(path, data):
    return partial(engines.onnxruntime(path, THREADS, None), {"data": data})


def main():
    import torch

    data = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "resnet18.onnx")
        network = in_torch(workload()[1])
        torch.onnx.export(network, (torch.tensor(data),), path, external_data=False, verbose=False)
        jobs = [partial(through_the_facade, data), partial(in_onnxruntime, path, data)]
        results, (ours, theirs) = turns.race(jobs)
    error = turns.checked_error(*results)
    times = (f"{statistics.median(seconds) * 1000:.2f} ms" for seconds in (ours, theirs))
    print("Tilewright {}, ONNX Runtime {}".format(*times))
    print(f"{turns.speedup(ours, theirs):.2f}x, with a relative error of {error:.0e}")


if __name__ == "__main__":
    main()
