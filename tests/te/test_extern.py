"""Hand-written statements, and their calls of LLVM, C and Python."""

import numpy as np
import pytest

import tilewright as tw
from tilewright import te, tir

X = te.placeholder((te.var("rows"), 8), name="x")
VALUES = np.random.default_rng(0).standard_normal((5, 8), np.float32)
HALVE = """
define void @halve(ptr %from, ptr %to) {
  %value = load <8 x float>, ptr %from, align 4
  %half = fmul <8 x float> %value, splat (float 0.5)
  store <8 x float> %half, ptr %to, align 4
  ret void
}
"""


def written(write, **options):
    """The tensor that `write(ib, x, y)` fills."""

    def code(ins, outs):
        write(ib := tir.ir_builder.create(), ins[0], outs[0])
        return ib.get()

    return te.extern(X.shape, [X], code, "y", **options)


def result_of(y, target=None):
    kernel = te.build(te.create_schedule(y), [X, y], target)
    kernel(VALUES, result := np.full(VALUES.shape, 77, y.dtype))
    return result


def row_by_row(step, kind="serial", **imports):
    def write(ib, x, y):
        for language, source in imports.items():
            ib.scope_attr(None, f"pragma_import_{language}", source)
        with ib.for_range(0, x.shape[0], kind=kind) as row:
            ib.emit(step(x, y, row))

    return written(write)


def test_loops_branches_and_variables():
    def write(ib, x, y):
        source, steps = ib.buffer_ptr(x), ib.buffer_ptr(y)
        with ib.for_range(0, x.shape[0] * 8, kind="parallel") as i:
            number = ib.allocate("int32", 1, scope="local")
            number[0] = abs(source[i] * 20).astype("int32") + 1
            first = ib.let("first", number[0])
            steps[i] = 0
            with ib.while_loop(number[0] > 1):
                with ib.if_scope(number[0] % 2 == 0):
                    number[0] >>= 1
                with ib.else_scope():
                    number[0] = 3 * number[0] + 1
                steps[i // 8, i % 8] += 1
            steps[i] += 1000 * first

    def collatz(number):
        return 0 if number == 1 else 1 + collatz(3 * number + 1 if number % 2 else number // 2)

    firsts = abs(VALUES * 20).astype(int) + 1
    expected = np.vectorize(collatz)(firsts) + 1000 * firsts
    np.testing.assert_array_equal(result_of(written(write, dtype="int32")), expected)


def test_flat_indices_need_no_check_for_each_element():
    def write(ib, x, y):
        with ib.for_range(0, x.shape[0]) as i, ib.for_range(0, 8, kind="vectorize") as j:
            ib.buffer_ptr(y)[i * 8 + j] = ib.buffer_ptr(x)[i * 8 + 7 - j]

    text = te.lower(te.create_schedule(y := written(write)), [X, y])
    assert "checked" not in text and "vectorized" in text
    np.testing.assert_array_equal(result_of(y), VALUES[:, ::-1])


def test_a_vector_is_read_before_it_is_written():
    x = te.placeholder((100,), "int8")

    def code(ins, outs):
        ib = tir.ir_builder.create()
        ib.emit(outs[0].vstore(0, ins[0].vload(0, "int8x100")))
        ib.emit(outs[0].vstore(1, outs[0].vload(0, "int8x99")))
        return ib.get()

    y = te.extern(x.shape, [x], code)
    te.build(te.create_schedule(y), [x, y])(
        np.arange(100, dtype="i1"), result := np.empty(100, "i1")
    )
    assert result.tolist() == [0, *range(99)]


def test_llvm_intrinsics_on_vectors_of_several_widths():
    def step(x, y, row):
        octets = te.reinterpret("uint8x32", x.vload([row, 0], "float32x8"))
        mirrored = tir.call_llvm_pure_intrin("uint8x32", "llvm.vector.reverse", octets)
        words = te.reinterpret("uint32x8", mirrored)
        swapped = tir.call_llvm_intrin("uint32x8", "llvm.bswap", te.const(1, "uint32"), words)
        return y.vstore(
            [row, 0], 2 * te.reinterpret("float32x8", swapped) + te.const(1, "float32x8")
        )

    np.testing.assert_array_equal(result_of(row_by_row(step)), 2 * VALUES[:, ::-1] + 1)


def calling(name):
    return lambda x, y, row: tir.call_extern(
        "void", name, x.access_ptr("r", offset=8 * row), y.access_ptr("w", offset=8 * row)
    )


def test_llvm_text():
    y = row_by_row(calling("halve"), "parallel", llvm=HALVE)
    np.testing.assert_array_equal(result_of(y), VALUES / 2)


def test_c_gets_its_numbers_converted():
    source = """
        #include <math.h>
        double scaled(const float *x, char at, double by) { return fabs(x[at]) * by; }
    """

    def write(ib, x, y):
        ib.scope_attr(None, "pragma_import_c", source)
        with ib.for_range(0, x.shape[0] * 8) as i:
            ib.buffer_ptr(y)[i] = tir.call_extern("float64", "scaled", x, i, 3)

    np.testing.assert_array_equal(
        result_of(written(write, dtype="float64")), 3 * abs(VALUES.astype(float))
    )


def test_a_pure_function_of_the_c_library_in_a_vectorised_formula():
    y = te.compute(X.shape, lambda i, j: tir.call_pure_extern("float32", "tanhf", X[i, j]))
    schedule = te.create_schedule(y)
    schedule[y].vectorize(y.op.axis[1])
    te.build(schedule, [X, y])(VALUES, result := np.empty_like(VALUES))
    np.testing.assert_allclose(result, np.tanh(VALUES), rtol=1e-6)


def test_python_gets_arrays_numbers_and_text():
    seen = []

    @te.register_func("test.row")
    def copy_row(x, y, row, factor, flag, text):
        seen.append((x.flags.writeable, factor, flag, text))
        y[row] = x[row] * factor

    def step(x, y, row):
        return tir.call_packed("test.row", x, y, row, 0.1, True, text)

    text = 'é "\\00\n'
    np.testing.assert_array_equal(result_of(row_by_row(step, "parallel")), VALUES * 0.1)
    assert seen == 5 * [(False, 0.1, True, text)]


def test_python_gives_a_number_and_several_results():
    te.register_func("test.split", lambda x, low, high: np.copyto(high, x > 0) or 41)

    def code(ins, outs):
        ib = tir.ir_builder.create()
        ib.buffer_ptr(outs[0])[0] = tir.call_packed("test.split", *ins, *outs) + 1
        return ib.get()

    outputs = te.extern([(), X.shape], [X], code, dtype=["int32", "bool"])
    answer, flags = np.zeros((), np.int32), np.zeros(VALUES.shape, bool)
    te.build(te.create_schedule(outputs[0].op), [X, *outputs])(VALUES, answer, flags)
    assert answer == 42 and (flags == (VALUES > 0)).all()


@pytest.mark.parametrize("kind", ["serial", "parallel"])
def test_an_exception_in_python_reaches_the_caller(kind):
    te.register_func("test.fail", lambda row: 1 / (row - 4))
    with pytest.raises(ZeroDivisionError):
        result_of(row_by_row(lambda x, y, row: tir.call_packed("test.fail", row), kind))


def storing(index, value):
    return lambda: written(lambda ib, x, y: ib.emit(y.vstore(index, value(x))))


def leaking(ib, x, y):
    with ib.for_range(0, 2) as i:
        pass
    ib.emit(y.vstore([0, i], 1.0))


def stray_else(ib, x, y):
    with ib.else_scope():
        pass


MISTAKES = [
    (storing([0, 8], lambda x: 1.0), "writes y.* outside"),
    (storing([0, 0], lambda x: x.vload([0, 0]).astype("int32")), "Use astype"),
    (storing([0, 0], lambda x: x.vload([0, 0], "int32x4")), "holds float32"),
    (storing(0, lambda x: x.vload(0, "float32x4") + x.vload(0, "float32x8")), "mixes vectors"),
    (storing(0, lambda x: te.reinterpret("int8", x.vload(0))), "cannot be reinterpreted"),
    (lambda: written(lambda ib, x, y: ib.emit(x.vstore(0, 1.0))), "writes to the input x"),
    (lambda: written(leaking), "uses i outside"),
    (lambda: written(stray_else), "directly after"),
    (lambda: written(lambda ib, x, y: ib.scope_attr(None, "colour", 1)), "unknown"),
    (lambda: written(lambda ib, x, y: ib.scope_attr(None, "pragma_dma_copy", 1)), "no use for"),
    (lambda: written(lambda ib, x, y: ib.allocate("int8", 4, scope="local.acc")), "lacks"),
    (lambda: te.extern((1,), [X], lambda ins, outs: None), "must return"),
    (lambda: te.extern((1,), [], lambda ins, outs: None), "Give dtype="),
    (lambda: row_by_row(calling("x); abort(")), "not the name"),
    (lambda: row_by_row(calling("nowhere")), "cannot be linked"),
    (lambda: row_by_row(calling("halve"), llvm="define what"), "not valid"),
    (lambda: row_by_row(calling("halve"), c="void halve(float *x) {}"), "takes 1 arguments"),
    (lambda: row_by_row(calling("halve"), c="void halve(int x, int y) {}"), "takes i32"),
    (lambda: row_by_row(calling("halve"), c="void halve("), "does not compile"),
    (lambda: row_by_row(calling("llvm.sqrt")), "LLVM cannot compile"),
    (lambda: row_by_row(lambda *_: tir.call_packed("test.absent")), "No Python function"),
]


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES, ids=[cause for _, cause in MISTAKES])
def test_mistake(mistake, cause):
    with pytest.raises(tw.Error, match=cause):
        result_of(mistake())


def test_an_instruction_that_the_target_lacks_ends_no_process():
    def step(x, y, row):
        words = te.reinterpret("int32x8", x.vload([row, 0], "float32x8"))
        halves = te.reinterpret("int16x16", words)
        sums = tir.call_llvm_pure_intrin("int32x8", "llvm.x86.avx2.pmadd.wd", halves, halves)
        return y.vstore([row, 0], sums.astype("float32"))

    with pytest.raises(tw.Error, match="LLVM cannot compile"):
        result_of(row_by_row(step), "llvm -mtriple=aarch64-linux-gnu")
