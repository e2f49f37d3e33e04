"""Tunes each convolution of a ResNet, then the whole graph, and times the result.

tilewright tvm tune_x86.py [TRIALS_PER_TASK [LAYERS IMAGE_SIZE]]
"""

import os
import sys

import numpy as np
import tvm
import tvm.contrib.graph_executor as runtime
from tvm import autotvm, relay
from tvm.autotvm.graph_tuner import DPTuner
from tvm.autotvm.tuner import RandomTuner
from tvm.relay import testing

most_trials, layers, size = [*map(int, sys.argv[1:]), *(10**9, 18, 224)[len(sys.argv) - 1 :]]
os.environ["TVM_NUM_THREADS"] = "1"
target, log_file, graph_file = "llvm", "resnet.log", "resnet_graph_opt.log"
measure_option = autotvm.measure_option(
    builder=autotvm.LocalBuilder(),
    runner=autotvm.LocalRunner(number=1, repeat=10, min_repeat_ms=0, enable_cpu_cache_flush=True),
)

mod, params = testing.resnet.get_workload(num_layers=layers, image_shape=(3, size, size))
data = np.random.uniform(size=(1, 3, size, size)).astype("float32")
convolutions = (relay.op.get("nn.conv2d"),)
tasks = autotvm.task.extract_from_program(
    mod["main"], target=target, params=params, ops=convolutions
)

for i, task in enumerate(tasks):
    n_trial = min(most_trials, len(task.config_space))
    RandomTuner(task).tune(
        n_trial=n_trial,
        early_stopping=None,
        measure_option=measure_option,
        callbacks=[
            autotvm.callback.progress_bar(n_trial, prefix=f"[Task {i + 1:2d}/{len(tasks):2d}] "),
            autotvm.callback.log_to_file(log_file),
        ],
    )

executor = DPTuner(mod["main"], {"data": data.shape}, log_file, convolutions, target)
executor.benchmark_layout_transform(min_exec_num=2000)
executor.run()
executor.write_opt_sch2record_file(graph_file)


def evaluate(title):
    with tvm.transform.PassContext(opt_level=3):
        lib = relay.build_module.build(mod, target=target, params=params)
    module = runtime.GraphModule(lib["default"](tvm.cpu()))
    module.set_input("data", tvm.nd.array(data))
    print(title)
    print(module.benchmark(tvm.cpu(), number=10, repeat=10))
    return module.get_output(0).numpy()


expected = evaluate("Untuned")
with autotvm.apply_history_best(log_file):
    tvm.testing.assert_allclose(evaluate("With each layer's best"), expected, rtol=1e-4)
with autotvm.apply_graph_best(graph_file):
    tvm.testing.assert_allclose(evaluate("With the graph tuner's choice"), expected, rtol=1e-4)
