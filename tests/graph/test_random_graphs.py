"""Random graphs, for the ways in which passes and the memory plan meet."""

import os
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import assert_same, reference
from random_graphs import Generator

import tilewright as tw
from tilewright.graph.ir import INPUT, Node
from tilewright.graph.memory import plan_memory

GRAPHS = int(os.environ.get("RANDOM_GRAPHS", 200))


@pytest.mark.filterwarnings("ignore:Compiling the model for each")
@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(n, marks=pytest.mark.full) for n in range(30, GRAPHS))]
)
def test_random_graphs_agree_with_onnx_runtime(seed):
    generator = Generator(seed)
    model, feed = generator.net.model(*generator.outputs(8)), generator.net.feed
    expected = reference(model, feed)
    for opt_level in (seed % 3, 3):
        assert_same(tw.compile(model, opt_level=opt_level).run(feed), expected, tolerance=1e-4)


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
