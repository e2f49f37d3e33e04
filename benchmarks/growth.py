"""How compile time grows with a model: `python -m benchmarks.growth`.

Each figure is the least of a few compiles with an empty cache. It fails if ten times the
size costs more than 15 times the time.
"""

import os
import sys
import tempfile
import time
from itertools import cycle, pairwise

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw

MOST_GROWTH = 15
ROUNDS = 3
LONGEST_REPEATED_SECONDS = 2


def model(nodes, inputs, outputs, constants=()):
    graph = helper.make_graph(
        nodes,
        "growth",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, inputs[name]) for name in inputs],
        list(map(helper.make_empty_tensor_value_info, outputs)),
        [numpy_helper.from_array(np.array(value), name) for name, value in constants],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def concat(shapes):
    inputs = {f"x{number}": shape for number, shape in enumerate(shapes)}
    return model([helper.make_node("Concat", inputs, ["y"], axis=0)], inputs, ["y"])


def concat_of_equal_inputs(count):
    return concat([[4, 3]] * count)


def concat_of_unequal_inputs(count):
    return concat([length, 3] for length in np.random.default_rng(0).integers(1, 9, count).tolist())


def concat_of_open_inputs(count):
    return concat([f"n{number}", 3] for number in range(count))


def split(count):
    outputs = [f"y{number}" for number in range(count)]
    node = helper.make_node("Split", ["x"], outputs, num_outputs=count)
    return model([node], {"x": [4 * count, 3]}, outputs)


def reshape_and_transpose_pairs(count):
    """The shapes are drawn at random, so that few of the kernels are alike."""
    elements = 2 * 3 * 5 * 7 * 11 * 13
    divisors = [rows for rows in range(2, elements) if elements % rows == 0]
    nodes, shapes = [], []
    for number, rows in enumerate(np.random.default_rng(0).choice(divisors, count).tolist()):
        shapes.append((f"shape{number}", [rows, -1]))
        nodes.append(helper.make_node("Reshape", [f"x{number}", f"shape{number}"], [f"r{number}"]))
        nodes.append(helper.make_node("Transpose", [f"r{number}"], [f"x{number + 1}"]))
    return model(nodes, {"x0": [elements]}, [f"x{count}"], shapes)


def nodes_in_a_chain(count):
    width, random, nodes, weights = 24, np.random.default_rng(0), [], []
    shapes = {"MatMul": (width, width), "Add": width, "Relu": None, "Mul": width, "Tanh": None}
    for number, operator in zip(range(count), cycle(shapes)):
        inputs = [f"x{number}"]
        if shape := shapes[operator]:
            inputs.append(f"w{number}")
            weights.append((inputs[-1], random.standard_normal(shape, np.float32)))
        nodes.append(helper.make_node(operator, inputs, [f"x{number + 1}"]))
    return model(nodes, {"x0": [8, width]}, [f"x{count}"], weights)


FAMILIES = {
    nodes_in_a_chain: (1000, 10000),
    concat_of_equal_inputs: (20, 200, 2000, 20000),
    concat_of_unequal_inputs: (20, 200, 2000),
    concat_of_open_inputs: (20, 200, 2000),
    split: (20, 200, 2000),
    reshape_and_transpose_pairs: (3, 30, 300),
}


def compile_seconds(source):
    times = []
    while len(times) < ROUNDS and sum(times) < LONGEST_REPEATED_SECONDS:
        with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE"]:
            start = time.perf_counter()
            tw.compile(source)
            times.append(time.perf_counter() - start)
    return min(times)


def main():
    compile_seconds(split(2))  # which imports the compiler
    print("| Model | Sizes | Seconds | Growth |\n|---|--:|--:|--:|")
    worst = 0
    for family, counts in FAMILIES.items():
        seconds = [compile_seconds(family(count)) for count in counts]
        ratios = [larger / smaller for smaller, larger in pairwise(seconds)]
        worst = max(worst, *ratios)
        columns = (
            [family.__name__.replace("_", " ").capitalize()],
            [f"{count:,}" for count in counts],
            [f"{value:.2f}" for value in seconds],
            [f"{ratio:.1f}x" for ratio in ratios],
        )
        print(f"| {' | '.join(map(' / '.join, columns))} |", flush=True)
    sys.exit(worst > MOST_GROWTH)


if __name__ == "__main__":
    main()
