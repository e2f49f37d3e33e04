"""A hybrid script gives what it gives as Python, and a mistake in it names its line."""

import inspect
import math
import random
import runpy

import numpy as np
import pytest

import tilewright as tw
from tilewright import te
from tilewright.te.hybrid import (
    allocate,
    bind,
    const_range,
    output_tensor,
    parallel,
    unroll,
    vectorize,
)

RANDOM = np.random.default_rng(0)
WEIGHTS = [0.25, 0.5, 0.25]


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def run(script, *arguments, is_open=False, arrange=lambda stage: None):
    """The compiled results, as a tuple. With `is_open`, equal sizes share a variable."""
    arrays = [x for x in arguments if isinstance(x, np.ndarray)]
    names = {size: te.var(f"n{size}") if is_open else size for x in arrays for size in x.shape}
    tensors = {id(x): te.placeholder([names[n] for n in x.shape], x.dtype) for x in arrays}
    outputs = script(*(tensors.get(id(x), x) for x in arguments))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    schedule = te.create_schedule(outputs[0].op)
    arrange(schedule[outputs[0]])
    return te.build(schedule, [*tensors.values(), *outputs]), arrays


def check(script, *arguments, **options):
    kernel, arrays = run(script, *arguments, **options)
    expected = script(*arguments)
    expected = expected if isinstance(expected, tuple) else (expected,)
    kernel(*arrays, *(results := [np.full_like(x, 77) for x in expected]))
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-6)


@te.hybrid.script
def product(a, b):
    rows, depth = a.shape
    c = output_tensor((rows, b.shape[1]), a.dtype)
    for i in range(rows):
        for j in range(b.shape[1]):
            c[i, j] = 0
    for i in range(rows):
        for k in range(depth):
            for j in range(b.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


@te.hybrid.script
def smoothed(x):
    y = output_tensor(x.shape)
    for i in parallel(len(x)):
        total = 0.0
        for tap in const_range(len(WEIGHTS)):
            if 0 <= i + tap - 1 < x.shape[0]:
                total += WEIGHTS[tap] * x[i + tap - 1]
        y[i] = total
    return y


@te.hybrid.script
def triangle(a):
    y = output_tensor((a.shape[0],))
    for i in range(a.shape[0] - 1, -1, -1):
        y[i] = a[i, i]
        for j in range(i + 1, a.shape[0]):
            y[i] -= a[i, j] * y[j] / 4
    return y


@te.hybrid.script
def sparse_product(starts, columns, values, x):
    y = output_tensor((starts.shape[0] - 1,))
    for row in parallel(starts.shape[0] - 1):
        y[row] = 0.0
        for at in range(starts[row], starts[row + 1]):
            y[row] += values[at] * x[columns[at]]
    return y


@te.hybrid.script
def insertion_sort(x):
    y, moves = output_tensor(x.shape), output_tensor((1,), "int32")
    moves[0] = 0
    for i in range(x.shape[0]):
        at = i
        while at > 0 and y[at - 1] > x[i]:
            y[at] = y[at - 1]
            at -= 1
            moves[0] += 1
        y[at] = x[i]
    return y, moves


@te.hybrid.script
def lanes_with_their_own_branches(x):
    y = output_tensor(x.shape)
    for i in vectorize(x.shape[0]):
        y[i] = x[i]
        size = abs(x[i])
        if y[i] > 0.5:
            y[i] = -size
            y[i] *= 3
        elif size < 0.3:
            y[i] = 9
        else:
            for _ in unroll(2):
                size = size * 2
            y[i] += size
    return y


@te.hybrid.script
def dependent_loops_marked_otherwise(x):
    y, total = output_tensor(x.shape), output_tensor((1,))
    y[0] = x[0]
    total[0] = 0
    for i in vectorize(1, x.shape[0]):
        y[i] = y[i - 1] + x[i]
    for i in parallel(x.shape[0]):
        total[0] += x[i]
    return y, total


@te.hybrid.script
def clamped(value, limit):
    if value > limit:
        value = limit
    return value


@te.hybrid.script
def calling_others(a, b):
    squares = product(a, b)
    held = allocate((2,), "float32", "shared")
    y = output_tensor((a.shape[0],))
    for i in range(a.shape[0]):
        held[0], held[1] = squares[i, 0], squares[i, 1]
        held[0], held[1] = held[1], held[0]
        y[i] = clamped(held[0], 0.5) - held[1]
    return y


@te.hybrid.script
def functions(x, n):
    y, m = output_tensor(x.shape), output_tensor(n.shape, "int32")
    for i in range(x.shape[0]):
        size = abs(x[i]) + 0.5
        y[i] = sqrt(size) + log(size) + math.exp(x[i]) + tanh(x[i]) + sigmoid(x[i])  # noqa: F821
        y[i] += rsqrt(size) + power(size, 1.5) + round(x[i] * 3) + x[i] ** 2  # noqa: F821
        y[i] += max(ninf("float32"), x[i]) + min(x[i], 0.25, inf("float32"))  # noqa: F821
        m[i] = popcount(n[i]) + (n[i] & 6 | 1) + (~n[i] ^ 5) + ceil_div(n[i], 7)  # noqa: F821
        m[i] += n[i] // 3 + n[i] % 5 + int32(x[i] * 4) + (n[i] >> 2) + (i << 1)  # noqa: F821
        m[i] += 1 if not (n[i] < 0 or i == 2) else -1
    return y, m


STARTS, COLUMNS = np.int32([0, 2, 2, 5]), np.int64([0, 6, 1, 2, 6])
CASES = [
    (product, floats(7, 5), floats(5, 9)),
    (smoothed, floats(37)),
    (smoothed, floats(1)),
    (triangle, floats(6, 6)),
    (sparse_product, STARTS, COLUMNS, floats(5), floats(7)),
    (insertion_sort, floats(23)),
    (lanes_with_their_own_branches, floats(45)),
    (dependent_loops_marked_otherwise, floats(50)),
    (calling_others, floats(7, 5), floats(5, 9)),
    (functions, floats(19), RANDOM.integers(-999, 999, 19, np.int32)),
]


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("case", CASES, ids=[case[0].__name__ for case in CASES])
def test_it_compiles_to_what_python_gives(case, is_open):
    check(*case, is_open=is_open)


def test_as_python_it_gives_what_numpy_gives():
    a, b = floats(4, 3), floats(3, 5)
    np.testing.assert_allclose(product(a, b), a @ b, atol=1e-6)
    np.testing.assert_array_equal(insertion_sort(a[:, 0])[0], np.sort(a[:, 0]))


def test_nested_lists_take_several_indices():
    @te.hybrid.script
    def corners(x, table):
        y = output_tensor((2,))
        for i in const_range(2):
            y[i] = x[i] * table[i, 1 - i]
        return y

    kernel, (x,) = run(corners, floats(2), [[1, 2], [4, 8]])
    kernel(x, y := floats(2))
    np.testing.assert_array_equal(y, x * [2, 4])


def loops_of(script, *shapes):
    inputs = [te.placeholder(shape) for shape in shapes]
    outputs = script(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return te.lower(te.create_schedule(outputs), [*inputs, *outputs])


def test_independent_loops_keep_their_kinds_and_need_no_checks():
    n = te.var()
    assert "parallel(n)" in (text := loops_of(smoothed, (n,))) and "checked" not in text
    assert "vectorized(n)" in loops_of(lanes_with_their_own_branches, (n,))
    assert "checked" not in loops_of(triangle, (n, n))


@pytest.mark.parametrize("seed", range(12))
def test_a_schedule_keeps_the_result(seed):
    draw = random.Random(seed)

    def arrange(stage):
        *_, i, k, j = stage.op.axis
        loops = [*stage.split(i, draw.randint(1, 4)), *stage.split(j, draw.randint(2, 8))]
        draw.shuffle(loops)
        if draw.random() < 0.5:
            stage.reorder(*loops[:2], k, *loops[2:])
            loops[:2] = [stage.fuse(*loops[:2])]
        else:
            stage.reorder(loops[0], k, *loops[1:])
        stage.parallel(loops[0])
        stage.vectorize(loops[-1])

    check(product, floats(7, 5), floats(5, 11), is_open=seed % 2, arrange=arrange)


@te.hybrid.script
def wavefront(x):
    y = output_tensor(x.shape)
    for i in range(1, 5):
        for j in range(4):
            y[i, j] = y[i - 1, j + 1] + x[i, j]
    for i in range(5):
        y[i, 0] = 1
    return y


@pytest.mark.parametrize(
    ("arrange", "cause"),
    [
        (lambda s: s.parallel(s.op.axis[0]), "may depend on each other"),
        (lambda s: s.reorder(s.op.axis[1], s.op.axis[0]), "may depend on each other"),
        (lambda s: s.fuse(*s.op.axis[1:]), "hold nothing but each other"),
        (lambda s: s.reorder(s.op.axis[2], s.op.axis[1]), "hold nothing but each other"),
        (lambda s: s.compute_inline(), "te.compute"),
        (lambda s: s.bind(s.op.axis[2], te.thread_axis("threadIdx.x")), "the target is a CPU"),
    ],
)
def test_a_schedule_that_could_change_the_result_is_refused(arrange, cause):
    with pytest.raises(te.ScheduleError, match=cause):
        run(wavefront, floats(5, 5), arrange=arrange)


def reads_too_far(x):
    y = output_tensor(x.shape)
    for i in range(8):
        y[i] = x[i + 1]  # here
    return y


def writes_too_far(x):
    y = output_tensor((4,))
    for i in range(8):
        y[i] = x[i]  # here
    return y


def writes_its_input(x):
    y = output_tensor((4,))
    x[0] = 1  # here
    return y


def assigns_its_counter(x):
    for i in range(8):
        i = i + 1  # here
    return x


def outlives_its_block(x):
    y = output_tensor((1,))
    if x[0] > 0:
        sign = 1
    y[0] = sign  # here
    return y


def truncates(x):
    total = 0
    total += x[0]  # here
    return x


def breaks(x):
    for _ in range(8):
        break  # here
    return x


def slices(x):
    return x[1:]  # here


def calls_python(x):
    return sorted(x)  # here


def picks_from_a_list(x):
    for i in range(3):
        x[i] = WEIGHTS[i]  # here
    return x


def asserts(x):
    assert x.shape[0] == 4, "four, please"  # here
    return x


def returns_nothing(x):
    output_tensor((4,))  # here


def returns_its_input(x):
    return x  # here


def divides_by_zero(x):
    return output_tensor((8 // 0,))  # here


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (reads_too_far, "runs from 1 to 8"),
        (writes_too_far, "writes y.* outside"),
        (writes_its_input, "writes to the input"),
        (assigns_its_counter, "cannot be assigned"),
        (outlives_its_block, "lives in the block"),
        (truncates, "cannot take a float"),
        (breaks, "kind of statement"),
        (slices, "cannot have the expression"),
        (calls_python, "cannot call sorted"),
        (picks_from_a_list, "constant index"),
        (asserts, "four, please"),
        (returns_nothing, "must end by returning"),
        (returns_its_input, "output_tensor"),
        (divides_by_zero, "ZeroDivisionError"),
    ],
)
def test_a_mistake_names_its_line(function, cause):
    with pytest.raises(tw.Error, match=f"Line {marked_line(function)} of test_hybrid.py.*{cause}"):
        te.hybrid.script(function)(te.placeholder((8,), name="x"))


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if "# here" in line)


def gathers(x, picks):
    y = output_tensor(picks.shape)
    for i in vectorize(picks.shape[0]):
        y[i] = x[picks[i]]  # here
    return y


def scatters(x, picks):
    y = output_tensor(x.shape)
    for i in range(picks.shape[0]):
        y[picks[i]] = x[0]  # here
    return y


def asserts_on_data(x, picks):
    y = output_tensor(picks.shape)
    for i in parallel(picks.shape[0]):
        assert 0 <= picks[i] < 3, "out of range"  # here
        y[i] = x[i]
    return y


@pytest.mark.parametrize("function", [gathers, scatters, asserts_on_data])
@pytest.mark.parametrize("wrong", [-1, 3, 2**40])
def test_a_failure_in_a_run_names_its_line(function, wrong):
    kernel, (x, picks) = run(te.hybrid.script(function), floats(3), np.int64([0, wrong, 1]))
    with pytest.raises(tw.Error, match=f"Line {marked_line(function)} of .*out of range"):
        kernel(x, picks, floats(3))
    kernel(x, np.int64([0, 0, 0]), y := floats(3))
    assert y[0] == x[0]


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_a_float_saturates_on_its_way_to_an_index(real, is_wide):
    @te.hybrid.script
    def counts(x):
        y = output_tensor((4,), "int32")
        for i in range(4):
            y[i] = 0
        for i in range(x.shape[0]):
            y[np.int64(x[i]) if is_wide else np.int32(x[i])] += 1
        return y

    x = real([-0.9, 0.9, np.nan, 3.9, 1, 3])
    kernel, _ = run(counts, x)
    kernel(x, y := np.empty(4, np.int32))
    assert y.tolist() == [3, 1, 0, 2]
    for x[2] in (-1, 4, 2**32, 2**64, -(2**31), -(2**63), np.inf, -np.inf):
        with pytest.raises(tw.Error, match="out of range"):
            kernel(x, y)


def test_open_sizes_are_checked_once_in_each_call():
    x = te.placeholder((te.var("n"),), name="x")
    y = te.hybrid.script(reads_too_far)(x)
    kernel = te.build(te.create_schedule(y), [x, y])
    kernel(floats(9), floats(9))
    with pytest.raises(tw.Error, match=f"Line {marked_line(reads_too_far)} .*outside x"):
        kernel(floats(8), floats(8))


def test_a_negative_size_is_refused():
    @te.hybrid.script
    def spare(x):
        unused, y = allocate((x.shape[0] - 9,)), output_tensor((1,))
        y[0] = len(unused)
        return y

    kernel, (x,) = run(spare, floats(3), is_open=True)
    with pytest.raises(tw.Error, match="is negative"):
        kernel(x, floats(1))


def test_threads_that_would_race_are_refused():
    @te.hybrid.script
    def total(x):
        y = output_tensor((1,))
        for i in bind("threadIdx.x", 8):
            y[0] += x[i]
        return y

    with pytest.raises(tw.Error, match="race"):
        total(te.placeholder((8,)))


def test_a_script_needs_its_source():
    names = {}
    exec("def unseen(x):\n    return x", names)
    with pytest.raises(tw.Error, match="in a file"):
        te.hybrid.script(names["unseen"])(te.placeholder((8,)))


@pytest.mark.parametrize("encoding, newline", [("utf-8-sig", "\r\n"), ("utf-8", "\n")])
def test_a_script_may_be_saved_in_any_style(tmp_path, encoding, newline):
    text = """from tilewright import te

if True:
\t@te.hybrid.script

\tdef doublé(x):
\t\tgröße = output_tensor(x.shape)  # für zwei
# in the margin
\t\tfor i in range(x.shape[0]):
\t\t\tgröße[i] = (x[i] *
2)
\t\treturn größe"""
    (path := tmp_path / "ядро 1.py").write_text(text, encoding=encoding, newline=newline)
    check(runpy.run_path(str(path))["doublé"], floats(5))
