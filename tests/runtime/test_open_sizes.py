"""Models whose sizes are known only when they run."""

import numpy as np
import pytest
from models import Net, assert_same, reference, steps

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("error:Compiling the model")


def size(net, x, axis):
    return net.Gather(net.Shape(x), [axis])


def attention(net, x):
    heads = net.Reshape(x, net.Concat(size(net, x, 0), size(net, x, 1), [2, 3], axis=0))
    heads = net.Transpose(heads, perm=[0, 2, 1, 3])
    scores = net.Softmax(net.MatMul(heads, net.Transpose(heads, perm=[0, 1, 3, 2])))
    return net.MatMul(scores, heads)


def positions(net, x):
    steps = net.Range(0, net.Gather(net.Shape(x), 1), 1)
    return net.Add(x, net.Gather(net.normal(40, 6), steps))


# Each takes a tensor of shape (n, m, 6).
FORMULAS = {
    "dense": lambda net, x: net.Relu(net.Add(net.MatMul(x, net.normal(6, 5)), net.normal(5))),
    "attention": attention,
    "positions": positions,
    "norm": lambda net, x: net.LayerNormalization(x, net.normal(6), net.normal(6)),
    "softmax": lambda net, x: net.Softmax(x, axis=1),
    "sum": lambda net, x: net.ReduceSum(x, [1], keepdims=0),
    "concat": lambda net, x: net.Concat(x, net.Neg(x), x, axis=1),
    "slice": lambda net, x: net.Slice(x, [1], [-1], [1], [2]),
    "reverse": lambda net, x: net.Slice(x, [-1], [-(2**63)], [1], [-1]),
    "pad": lambda net, x: net.Pad(x, [0, 2, 0, 1, 1, 0]),
    "tile": lambda net, x: net.Tile(x, [2, 3, 1]),
    "flatten": lambda net, x: net.Flatten(net.Neg(x), axis=2),
    "reshape": lambda net, x: net.Reshape(net.Neg(x), [-1, 3]),
    "shape": lambda net, x: net.Mul(net.Shape(x), net.Size(x)),
    "mask": lambda net, x: net.Trilu(net.Expand(1.0, net.Shape(x))),
}


@pytest.mark.parametrize("opt_level", [0, 3])
@pytest.mark.parametrize("name", FORMULAS)
def test_one_saved_program_serves_every_size(name, opt_level, tmp_path):
    net = Net()
    model = net.model(FORMULAS[name](net, net.input(net.normal(1, 1, 6), ["n", "m", 6])))
    tw.compile(model, opt_level=opt_level).save(tmp_path / "saved")
    module = tw.load(tmp_path / "saved")
    for n, m in [(2, 3), (1, 1), (3, 37), (0, 4), (2, 0), (1, 16), (2, 3)]:
        feed = {"x0": net.normal(n, m, 6)}
        assert_same(module.run(feed), reference(model, feed))


def test_a_convolutional_network_takes_any_image_that_fits(tmp_path):
    net = Net()
    x = net.input(net.normal(1, 3, 9, 9), ["n", 3, "h", "w"])
    y = net.Relu(net.Conv(x, net.normal(5, 3, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"))
    y = net.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    model = net.model(net.GlobalAveragePool(net.Conv(y, net.normal(4, 5, 2, 2))))
    module = tw.compile(model)
    for n, h, w in [(1, 5, 5), (2, 18, 7), (3, 8, 33)]:
        feed = {x: net.normal(n, 3, h, w)}
        assert_same(module.run(feed), reference(model, feed))
    module.save(tmp_path / "saved")
    for either in (module, tw.load(tmp_path / "saved")):
        with pytest.raises(tw.Error, match=r"'Conv3'.*window"):
            either.run({x: net.normal(1, 3, 4, 9)})


def test_one_kernel_serves_tensors_that_differ_only_in_the_names_of_their_sizes():
    net = Net()
    x, y = net.input(net.normal(3, 50), ["a", "b"]), net.input(net.normal(700, 2), ["c", "d"])
    flipped = net.input(net.normal(2, 700), ["d", "c"])
    module = net.check(*(net.TopK(net.Softmax(z), [1], outputs=2)[0] for z in (x, y, flipped)))
    assert 3 * len({step.symbol for step in steps(module)}) == len(steps(module))


def test_inferring_a_size_never_divides_by_zero():
    net = Net()
    x, y = net.input(net.normal(6), ["n"]), net.input(net.normal(3), ["m"])
    result = net.Reshape(x, net.Concat(net.Shape(y), [-1], axis=0))
    assert net.check(result).run({x: net.normal(0), y: net.normal(0)})[result].size == 0


def test_a_size_of_zero_in_a_shape_copies_the_input_size():
    net = Net()
    x, y = net.input(net.normal(2, 3), ["a", "b"]), net.input(net.normal(3, 2), ["c", "d"])
    module = net.check(result := net.Reshape(x, net.Shape(y)))
    feed = {x: net.normal(0, 3), y: net.normal(0, 0)}
    assert_same(module.run(feed), reference(net.model(result), feed))


def test_sizes_that_pass_through_floats_are_read_in_each_run():
    net = Net()
    x = net.input(net.normal(9), ["n"])
    root = net.Cast(net.Sqrt(net.Cast(net.Shape(x), to=1)), to=7)
    module = net.check(result := net.ConstantOfShape(root))
    assert module.run({x: net.normal(26)})[result].shape == (5,)
    assert steps(module)  # one program serves both


def test_a_failure_says_which_sizes_of_one_name_differ():
    net = Net()
    module = net.check(net.Add(*(net.input(net.normal(3), ["n"]) for _ in range(2))))
    with pytest.raises(tw.Error, match="'n' is 3 in 'x0' but 4 in 'x1'"):
        module.run({"x0": net.normal(3), "x1": net.normal(4)})


def test_compiling_for_each_shape_warns_once_and_cannot_be_saved(tmp_path):
    net = Net()
    x, weight = net.input(net.normal(1, 2, 9)), net.input(net.normal(3, 2, 2), [3, 2, "k"])
    model = net.model(net.Conv(x, weight))
    module = tw.compile(model)
    with pytest.warns(UserWarning, match="'Conv0'") as caught:
        for taps in (2, 3, 2):
            feed = {**net.feed, weight: net.normal(3, 2, taps)}
            assert_same(module.run(feed), reference(model, feed))
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(tw.Error, match=r"'Conv0'.*shapes="):
        module.save(tmp_path / "saved")


@pytest.mark.parametrize("is_output", [False, True])
@pytest.mark.parametrize("length", [2**12, 2**16, 2**16 + 1])
def test_sizes_beyond_memory_are_refused(length, is_output):
    net = Net()
    x = net.input(net.normal(2), ["n"])
    huge = net.Expand(x, net.Concat(*[net.Shape(x)] * 4, axis=0))
    result = huge if is_output else net.ReduceMax(net.Softmax(huge))
    module = net.check(result)
    with pytest.raises(tw.Error, match="memory"):
        module.run({x: np.zeros(length, np.float32)})
    assert_same(module.run(net.feed), reference(net.model(result), net.feed))


def test_scratch_follows_the_size_and_not_its_bound():
    net = Net()
    x = net.input(net.normal(5, 7, 6), ["a", "b", 6])
    part = net.Slice(x, [0, 0], [900_000] * 2, [0, 1])
    net.check(net.MatMul(part, net.Transpose(part, perm=[0, 2, 1])))
