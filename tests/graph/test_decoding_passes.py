"""The passes for models with state: rows that nothing reads, and products of one left operand."""

import pytest
from contributed import MICROSOFT, packed
from models import Net, assert_same, reference

import tilewright as tw
from tilewright.frontends.model import import_graph
from tilewright.frontends.reading import bound_model
from tilewright.graph.fusion import fuse
from tilewright.graph.passes import LEVELS, optimise
from tilewright.loops import index
from tilewright.loops.rewrite import substitute

WIDTH = 48
END = 2**62


@pytest.fixture
def net():
    return Net()


def graph_of(model, state=None):
    return optimise(import_graph(bound_model(model, None, None, None, state)), LEVELS)


def checked_graph(net, *outputs):
    """The optimised graph of the model with a counter as its state, once its results are right."""
    expected, feed = reference(net.model(*outputs), net.feed), dict(net.feed)
    state = {"count": net.Add(net.input(net.normal(1), name="count"), 1.0)}
    model = net.model(*outputs, *state.values())
    assert_same(tw.compile(model, state=state).stream().run(feed), expected)
    return graph_of(model, state)


def products(graph):
    return [node for node in graph.nodes if node.operator.name.endswith("matmul")]


def text(net, is_open=True):
    return net.input(net.normal(3, 7, WIDTH), ("batch", "length", WIDTH) if is_open else None)


def dense(net, x, columns, depth=WIDTH):
    return net.MatMul(x, net.normal(depth, columns, scale=0.2))


def coded(net, x, columns, depth=WIDTH, bits=4):
    codes = packed(net.random.integers(2**bits, size=(columns, depth // 16, 16)), bits)
    scales = net.normal(columns, depth // 16, scale=2.0**-bits)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": 16}
    return net.MatMulNBits(x, codes, scales, **sizes, **MICROSOFT)


def flattened(net, x, columns, depth=WIDTH):
    """As GPT-2's exports multiply."""
    y = net.Gemm(net.Reshape(x, [-1, depth]), net.normal(depth, columns), net.normal(columns))
    return net.Reshape(y, net.Concat(net.Shape(x, end=2), [columns], axis=0))


def last_row(net, x):
    return net.Slice(x, [-1], [END], [1])


def rows_of_products(graph):
    """At the sizes of `text`."""
    sizes = {size: {"batch": 3, "length": 7}.get(name, 0) for size, name in graph.sizes.items()}
    counts = (index.of(index.product(node.shape[:-1])) for node in products(graph))
    return [substitute(count, sizes).low for count in counts]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("layer", [dense, coded, flattened])
def test_the_last_layers_run_on_the_last_row(net, layer, is_open):
    x = text(net, is_open)
    inner = layer(net, net.LayerNormalization(x, net.normal(WIDTH), net.normal(WIDTH)), 32)
    x = net.Add(x, layer(net, net.Mul(inner, net.Sigmoid(inner)), WIDTH, 32))
    scores = net.Cast(layer(net, x, 37), to=11)
    graph = checked_graph(net, last_row(net, scores))
    assert rows_of_products(graph) == [3] * 3


@pytest.mark.parametrize("shape", [(), (37,), (7, 1), (7, 37), (3, 1, 37), (2, 3, 7, 37)])
def test_operands_that_broadcast_are_cut_only_if_they_have_rows(net, shape):
    y = net.Mul(dense(net, text(net, False), 37), net.input(net.normal(*shape)))
    (product,) = products(checked_graph(net, net.Slice(y, [2], [4], [-2])))
    assert product.shape == (3, 2, 37)


def test_rows_that_something_else_reads_are_computed(net):
    hidden = dense(net, text(net), WIDTH)
    graph = checked_graph(net, hidden, last_row(net, dense(net, hidden, 37)))
    assert rows_of_products(graph) == [21, 3]


@pytest.mark.parametrize(
    "reader",
    [
        lambda net, y: last_row(net, net.Softmax(y, axis=1)),
        lambda net, y: last_row(net, net.Reshape(y, [7, 3, 36])),
        lambda net, y: last_row(net, net.Reshape(y, [3, 14, 18])),
        lambda net, y: net.Slice(y, [0], [END], [1], [2]),
        lambda net, y: net.Slice(y, [-1, 1], [END, END], [1, 2]),
    ],
)
def test_other_slices_and_producers_give_the_same_values(net, reader):
    checked_graph(net, reader(net, dense(net, text(net, False), 36)))


@pytest.mark.parametrize("layer", [dense, coded, flattened])
def test_siblings_become_one_product(net, layer):
    x = text(net)
    graph = checked_graph(net, *(layer(net, x, columns) for columns in (37, 5, 16)))
    assert [node.shape[-1] for node in products(graph)] == [58]


@pytest.mark.parametrize("layer", [dense, coded])
def test_biases_and_slices_take_no_kernel_of_their_own(net, layer):
    x = text(net)
    gate, up, shift = (layer(net, x, 19) for _ in range(3))
    gate, shift = net.Add(net.normal(19), gate), net.Add(shift, 0.5)
    graph = checked_graph(net, net.Add(net.Mul(net.Relu(gate), up), shift))
    assert len(products(graph)) == 1 and len(fuse(graph)) == 3  # the third is for the counter


def test_a_part_that_several_kernels_read_is_not_copied(net):
    x = text(net)
    first, second = (net.Reshape(dense(net, x, 12), [0, 0, 3, 4]) for _ in range(2))
    graph = checked_graph(net, net.Softmax(first), net.Mul(net.Exp(first), second))
    assert len(fuse(graph)) == 4


def test_additions_that_are_no_biases_stay(net):
    x = text(net, False)
    first, second, third = (dense(net, x, 19) for _ in range(3))
    sums = net.Add(first, net.normal(7, 19)), net.Add(second, net.normal(19)), second
    graph = checked_graph(net, *sums, net.Add(third, net.normal(1, 1, 1, 19)))
    assert len(products(graph)) == 1


def test_products_that_differ_or_share_weights_stay_apart(net):
    x, shared = text(net), net.constant(net.normal(WIDTH, 40))
    outputs = [coded(net, x, 9), coded(net, x, 9, bits=8), dense(net, x, 9)]
    outputs += [net.MatMul(x, shared), net.MatMul(net.Relu(x), shared)]
    outputs.append(net.MatMul(x, net.input(net.normal(WIDTH, 9))))
    assert len(products(checked_graph(net, *outputs))) == len(outputs)


def test_a_model_without_state_keeps_its_kernels(net):
    x = text(net)
    y = last_row(net, net.Mul(dense(net, x, 9), dense(net, x, 9)))
    assert rows_of_products(graph_of(net.model(y))) == [21, 21]
