"""Random graphs, for the ways in which passes and the memory plan meet."""

import os
from contextlib import suppress
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import assert_same
from random_graphs import Generator

import tilewright as tw
from tilewright.graph.ir import INPUT, Node
from tilewright.graph.memory import plan_memory

# A count, or a range such as 1000-1400.
SEEDS = range(*map(int, os.environ.get("RANDOM_GRAPHS", "200").split("-")))
QUICK_SEEDS = 30


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "seed", [n if n < QUICK_SEEDS else pytest.param(n, marks=pytest.mark.full) for n in SEEDS]
)
def test_saved_random_graphs_agree_with_onnx_runtime(seed, tmp_path):
    model, runs = Generator(seed).graph(8)
    tw.compile(model, opt_level=min(seed % 9, 3)).save(tmp_path / "model.tw")
    module = tw.load(tmp_path / "model.tw")
    for label, feed, expected in runs:
        print(label, [array.shape for array in feed.values()])
        if expected is None:
            with suppress(tw.Error):
                module.run(feed)
        else:
            # Inputs and weights are of about 1, and by chance most of an output may cancel.
            assert_same(module.run(feed), expected, tolerance=1e-4, scale=1)


def tensor(size):
    return Node(INPUT, (size,), "uint8", "")


@given(st.lists(st.tuples(st.integers(0, 999), st.lists(st.integers(0, 99))), max_size=60))
def test_live_tensors_never_overlap(recipe):
    nodes, steps, last_use = [], [], {}
    for number, (size, sources) in enumerate(recipe):
        reads = [nodes[source % number] for source in sources[:3] if number]
        nodes.append(tensor(size))
        steps.append((reads, nodes[-1]))
        last_use |= dict.fromkeys([*reads, nodes[-1]], number)
    plan = plan_memory(steps)
    start = plan.offsets
    assert all(start[node] % 64 == 0 and start[node] + node.size <= plan.size for node in nodes)
    for (_, first), (born, second) in combinations(enumerate(nodes), 2):
        if last_use[first] >= born:
            ends = (start[node] + node.size for node in (first, second))
            assert min(ends) <= max(start[first], start[second])


def test_a_chain_needs_room_for_two_tensors():
    nodes = [tensor(1024) for _ in range(50)]
    plan = plan_memory([(nodes[:number][-1:], node) for number, node in enumerate(nodes)])
    assert plan.size == 2048
    assert np.unique(list(plan.offsets.values())).tolist() == [0, 1024]
