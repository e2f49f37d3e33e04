"""How compile time grows with the number of nodes: `python -m benchmarks.chain`."""

import os
import tempfile
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from benchmarks.startup import in_new_process

WIDTH = 24
PATTERN = ("MatMul", "Add", "Relu", "Mul", "Tanh")


def chain(length):
    random, nodes, weights = np.random.default_rng(0), [], []
    for number in range(length):
        operator, inputs = PATTERN[number % len(PATTERN)], [f"t{number}"]
        if shape := {"MatMul": (WIDTH, WIDTH), "Add": (WIDTH,), "Mul": (WIDTH,)}.get(operator):
            inputs.append(f"w{number}")
            values = random.standard_normal(shape, np.float32)
            weights.append(numpy_helper.from_array(values, inputs[-1]))
        nodes.append(helper.make_node(operator, inputs, [f"t{number + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"t{n}", TensorProto.FLOAT, (8, WIDTH)) for n in (0, length)
    )
    return helper.make_model(helper.make_graph(nodes, "chain", [first], [last], weights))


def seconds_to_result(length):
    model, feed = chain(length), {"t0": np.ones((8, WIDTH), np.float32)}
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE"]:
        tw.compile(chain(1)).run(feed)  # imports would flatter the ratio
        start = time.perf_counter()
        tw.compile(model).run(feed)
        return time.perf_counter() - start


if __name__ == "__main__":
    short, long = (in_new_process(seconds_to_result, length) for length in (1_000, 10_000))
    print(
        f"1,000 nodes: {short:.2f} s. 10,000 nodes: {long:.2f} s, {long / short:.1f} times as long."
    )
