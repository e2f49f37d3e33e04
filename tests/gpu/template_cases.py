"""Small networks of awkward sizes, each with the template that it should get on a GPU.

Run as a program, it checks them all on the first OpenCL device, which is how oclgrind sees them.
"""

import numpy as np
from contributed import MICROSOFT, packed
from models import Net, steps

PRODUCTS = ("Tiles", "Subgroups", "TensorCores")
CASES = {}


def case(name, *templates):
    return lambda build: CASES.setdefault(name, (build, templates))


def convolution(name, data, weight, *templates, open_batch=False, **attributes):
    @case(name, *templates)
    def build(net):
        x = net.input(net.normal(*data), ("batch", *data[1:]) if open_batch else None)
        y = net.Conv(x, net.normal(*weight), net.normal(weight[0]), **attributes)
        return net.Relu(y)


def product(name, left, right, *templates, shapes=(None, None), is_constant=True):
    @case(name, *templates)
    def build(net):
        factor = net.normal(*right) if is_constant else net.input(net.normal(*right), shapes[1])
        return net.Add(net.MatMul(net.input(net.normal(*left), shapes[0]), factor), 0.5)


def coded(name, rows, bits, block, *templates, is_open=False):
    @case(name, *templates)
    def build(net):
        x = net.input(net.normal(rows, 150), ("rows", 150) if is_open else None)
        blocks = -(-150 // block)
        codes, zeros = (net.random.integers(2**bits, size=(21, blocks, *n)) for n in ([block], []))
        tables = packed(codes, bits), net.normal(21, blocks), packed(zeros, bits)
        sizes = {"K": 150, "N": 21, "bits": bits, "block_size": block}
        return net.Add(net.MatMulNBits(x, *tables, **sizes, **MICROSOFT), 0.5)


def unary(name, template, operator, shape, *operands, declared=None, **attributes):
    @case(name, template)
    def build(net):
        x = net.input(net.normal(*shape), declared)
        return getattr(net, operator)(x, *map(np.array, operands), **attributes)


def attention(name, queries, keys, depth, features, is_open=False):
    @case(name, "Attention")
    def build(net):
        def operand(count, label, width):
            return net.input(net.normal(2, count, width), (2, label, width) if is_open else None)

        q, k = operand(queries, "queries", depth), operand(keys, "keys", depth)
        mask = np.where(net.normal(2, 1, keys) > 1, -np.inf, 0).astype(np.float32)
        scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])), 0.2)
        scores = net.Add(scores, net.input(mask, (2, 1, "keys") if is_open else None))
        return net.MatMul(net.Softmax(scores), operand(keys, "keys", features))


convolution("image", (1, 3, 19, 17), (10, 3, 5, 5), *PRODUCTS, strides=[2, 2], pads=[2, 1, 2, 3])
convolution("deep", (1, 96, 5, 5), (32, 96, 3, 3), *PRODUCTS, pads=[1] * 4)
convolution("grouped", (2, 12, 9, 7), (18, 4, 3, 2), *PRODUCTS, group=3, dilations=[2, 1])
convolution("open_batch", (3, 16, 6, 5), (24, 16, 1, 1), *PRODUCTS, open_batch=True)
convolution("volume", (1, 4, 5, 6, 4), (5, 4, 2, 3, 2), *PRODUCTS, pads=[1] * 6)
convolution("depthwise", (1, 24, 17, 15), (24, 1, 3, 3), "Channelwise", group=24, pads=[1] * 4)
convolution("multiplied", (2, 3, 8, 9), (6, 1, 5, 5), "Channelwise", group=3, strides=[2, 2])
product("ragged", (67, 45), (45, 70), *PRODUCTS)
product("batched", (2, 3, 9, 20), (3, 20, 11), *PRODUCTS, is_constant=False)
product("open", (33, 18), (18, 21), *PRODUCTS, shapes=(("m", "k"), ("k", "n")), is_constant=False)
product("one_row", (1, 300), (300, 37), "Reduce")
product("two_rows", (2, 130), (130, 41), "Reduce", is_constant=False)
coded("coded_rows", 19, 4, 32, *PRODUCTS)
coded("coded_row", 1, 4, 16, "Reduce")
coded("coded_open", 3, 8, 64, *PRODUCTS, is_open=True)
unary("max_pool", "Channelwise", "MaxPool", (1, 8, 13, 11), kernel_shape=[3, 3], pads=[1] * 4)
unary("wide_pool", "Reduce", "MaxPool", (1, 5, 13, 11), kernel_shape=[9, 7], pads=[1] * 4)
unary("along", "Reduce", "ReduceSum", (5, 333), [1])
unary("across", "Reduce", "ReduceMax", (3, 75, 35), [1])
unary("whole", "Reduce", "ReduceL1", (131, 301))
unary("open_sum", "Reduce", "ReduceSum", (7, 50), [1], declared=("m", "n"))
unary("softmax", "Rows", "Softmax", (3, 601))
unary("open_softmax", "Rows", "LogSoftmax", (2, 3, 70), declared=("a", 3, "b"))
unary("norm", "Rows", "LayerNormalization", (4, 37), np.float32([2] * 37))
unary("down_columns", "Stages", "Softmax", (2, 9, 5, 7), axis=1)
unary("vectors", "Pointwise", "Tanh", (65, 84))
unary("transposed", "Pointwise", "Transpose", (5, 7, 3), perm=[2, 0, 1])
unary("any_formula", "Stages", "LRN", (1, 21, 3, 4), size=19)
unary("routine", "Routine", "CumSum", (37, 9), 1)
attention("attention", 19, 45, 40, 70)
attention("open_attention", 5, 33, 16, 12, is_open=True)


@case("group_norm", "Stages")
def _group_norm(net):
    first = net.Transpose(net.input(net.normal(2, 70, 6), (2, "rows", 6)), perm=[0, 2, 1])
    return net.Transpose(net.InstanceNormalization(first, *net.normal(2, 6)), perm=[0, 2, 1])


@case("attention_with_sinks", "Attention")
def _attention_with_sinks(net):
    """With a cache and a window too."""
    new, past = net.input(net.normal(1, 19, 64)), net.input(net.normal(1, 2, 21, 8))
    operands = new, None, None, past, past, np.int32([39]), np.int32(40), *[None] * 4, net.normal(4)
    options = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 35, "outputs": 3}
    return net.GroupQueryAttention(*operands, domain="com.microsoft", **options)[0]


def check(name, **options):
    (build, templates), net = CASES[name], Net()
    module = net.check(build(net), **options)
    assert {step.place for step in steps(module)} == {options["target"].split()[0]}
    assert any(step.template.startswith(templates) for step in steps(module))
    return module


if __name__ == "__main__":
    for name in CASES:
        check(name, target="opencl", device=0)
    print(f"{len(CASES)} cases passed")
