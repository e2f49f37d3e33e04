"""What every device limits: the grid, a kernel's arguments, and the names in its source."""

import re

import numpy as np
import onnx
import pytest
import template_cases
from models import Net, assert_close, assert_same, steps

import tilewright as tw
from tilewright import te
from tilewright.loops.gpu import threads


def sources(module):
    return [forms["cl"].decode() for forms in module._compiled.program.device.modules]


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("columns", [8_294_400, "columns"])
def test_a_wide_product_fits_the_cuda_grid(columns, precision, stand_in, changed):
    changed(runs_kernels=False)  # which would take minutes
    net = Net()
    pixels = net.input(np.zeros((3, 8_294_400), np.float32), (3, columns))
    model = net.model(net.MatMul(net.normal(3, 3), pixels))
    tw.compile(model, target="cuda", precision=precision).run(net.feed)
    x, y, z = stand_in.grids[-1]
    assert x >= 8_294_400 // 128 and y == z == 1


@pytest.mark.parametrize("name", ["ragged", "deep", "grouped", "batched", "open"])
def test_products_on_a_flat_grid(name, gpu, monkeypatch):
    monkeypatch.setattr(threads, "MOST_BLOCKS", (2**31 - 1, 0, 0))
    template_cases.check(name, **gpu)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("tags", ["yxz", "zyx"])
def test_a_schedule_with_many_blocks_along_y_or_z(tags, is_open, gpu):
    shape = (65_537, 2, 3)
    x = te.placeholder([te.var() for _ in shape] if is_open else shape)
    y = te.compute(x.shape, lambda i, j, k: x[i, j, k] + j * k)
    schedule = te.create_schedule(y.op)
    for axis, tag in zip(y.op.axis, tags, strict=True):
        schedule[y].bind(axis, te.thread_axis(f"blockIdx.{tag}"))
    values, results = Net().normal(*shape), np.zeros(shape, np.float32)
    te.build(schedule, [x, y], **gpu)(values, results)
    assert_close(results, values + np.outer(range(2), range(3)).astype(np.float32))


def sum_of(count, is_open, **options):
    inputs = [te.placeholder((te.var() if is_open else 1,)) for _ in range(count)]

    def total(terms):
        half = len(terms) // 2
        return total(terms[:half]) + total(terms[half:]) if half else terms[0]

    y = te.compute((1,), lambda i: total([x[x.shape[0] - 1] for x in inputs]))
    schedule = te.create_schedule(y.op)
    schedule[y].bind(y.op.axis[0], te.thread_axis("threadIdx.x"))
    return te.build(schedule, [*inputs, y], **options)


@pytest.mark.parametrize(("most", "is_open"), [(63, False), (42, True)])
def test_the_arguments_of_an_opencl_kernel(most, is_open, pocl):
    result = np.zeros(1, np.float32)
    sum_of(most, is_open, **pocl)(*[np.ones(1, np.float32)] * most, result)
    assert result == most
    with pytest.raises(tw.Error, match=r"bytes of arguments.*limit is 1024.*fewer inputs"):
        sum_of(most + 1, is_open, **pocl)


def test_the_arguments_of_a_cuda_kernel():
    with pytest.raises(tw.Error, match=r"4104 bytes of arguments.*limit is 4096"):
        sum_of(512, False, target="cuda -arch=sm_80")


def most_argument_bytes(module):
    lists = re.findall(r"^\w+\(\n(.*?)\) {", "".join(sources(module)), re.MULTILINE | re.DOTALL)
    return 8 * max(len(arguments.split(",")) for arguments in lists)


def test_a_kernel_takes_the_sums_of_many_open_sizes(pocl):
    net = Net()
    inputs = [net.input(net.normal(2, n % 3), (2, f"n{n}")) for n in range(132)]
    parts = [net.Concat(*inputs[start::11], axis=1) for start in range(11)]
    chosen = net.Gather(net.Concat(*parts, axis=1), net.input(np.arange(-9, 120)), axis=1)
    module = net.check(*parts, chosen, net.Concat(*parts[::-1], axis=1), **pocl)
    assert most_argument_bytes(module) <= 1024


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("count", [64, 200])
def test_a_wide_concat_fits_any_opencl_device(count, is_open, pocl):
    net = Net()
    parts = [
        net.input(net.normal(2, 1 + n % 3), (2, f"n{n}") if is_open else None) for n in range(count)
    ]
    module = net.check(net.Concat(*parts, axis=1), **pocl)
    assert {step.place for step in steps(module)} == {"opencl"}
    assert most_argument_bytes(module) <= 1024


def test_no_name_is_reserved_in_opencl(pocl):
    net = Net()
    positions = net.input(np.array([4, -5]), ("int64",), name="quad")
    table = net.input(np.arange(5, dtype=np.uint64), name="kernel")
    rows = net.Gather(table, positions)
    module = net.check(net.Add(rows, rows), **pocl)
    words = set(re.findall(r"\b[a-z]\w*", "".join(sources(module))))
    # Vectors of any length, matrices, the types that are set aside, and a built-in function.
    scalar = "u?(char|short|int|long)|bool|half|float|double|quad"
    reserved = re.compile(rf"(as_)?({scalar})\d+(x\d+)?|quad|complex|imaginary|ulonglong|step")
    assert "failure" in words and not list(filter(reserved.fullmatch, words))


@pytest.mark.parametrize(("source", "result"), [("uint8", "int8"), ("float64", "int64")])
def test_bits_are_reinterpreted_as_signed_types(source, result, gpu):
    net = Net(26)
    values = np.array([0, 1, 200], source)
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(result))
    name = net.BitCast(net.input(values), to=element)
    assert_same(tw.compile(net.model(name), **gpu).run(net.feed), {name: values.view(result)})
