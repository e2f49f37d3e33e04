"""Random graphs, for the ways in which passes and the memory plan meet."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import Net

from tilewright.graph.ir import INPUT, Node
from tilewright.graph.memory import plan_memory


def grow(net, values):
    """One more tensor of shape (3, 3, 3), made of earlier ones."""
    x, y = (values[-1 - net.random.integers(min(len(values), 4))] for _ in range(2))
    axis, order = int(net.random.integers(3)), net.random.permutation(3).tolist()
    small = net.normal(*[(3,), (3, 1), (3, 1, 1), ()][net.random.integers(4)])
    choices = [
        lambda: net.Add(x, y),
        lambda: net.Mul(small, x),
        lambda: net.Add(x, small),
        lambda: net.Relu(x),
        lambda: net.Transpose(x, perm=order),
        lambda: net.Reshape(net.Transpose(net.Reshape(x, [9, 3])), [3, 3, 3]),
        lambda: net.MatMul(x, net.normal(3, 3, scale=0.5)),
        lambda: net.MatMul(net.Tanh(x), y),
        lambda: net.Conv(x, net.normal(3, 3, 3, scale=0.3), net.normal(3), pads=[1, 1]),
        lambda: net.MaxPool(x, kernel_shape=[2], pads=[1, 0]),
        lambda: net.Softmax(x, axis=axis),
        lambda: net.Sub(x, net.Expand(net.ReduceMax(y, [axis]), [3, 3, 3])),
        lambda: net.Slice(net.Concat(x, y, axis=axis), [5], [0], [axis], [-2]),
        lambda: net.Pad(x, [1, -1], 0.5, [axis]),
        lambda: net.Gather(x, [2, 0, -1], axis=axis),
    ]
    return choices[net.random.integers(len(choices))]()


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.full) for n in range(4, 100))]
)
def test_random_graphs_agree_at_every_level(seed):
    net = Net(seed=seed)
    values = [net.input(net.normal(3, 3, 3)) for _ in range(2)]
    for _ in range(12):
        values.append(grow(net, values))
    for opt_level in range(4):
        net.check(values[-1], values[-2], values[7], opt_level=opt_level)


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
