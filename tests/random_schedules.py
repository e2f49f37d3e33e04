"""Formulas with their NumPy twins, and random changes to their schedules."""

from contextlib import suppress
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright import te

MARGIN, SENTINEL = 64, -12345


def matmul(m, n, k):
    a, b = te.placeholder((m, k), name="a"), te.placeholder((k, n), name="b")
    bias, r = te.placeholder((n,), name="bias"), te.reduce_axis((0, k), "r")
    total = te.compute((m, n), lambda i, j: te.sum(a[i, r] * b[r, j], r), "total")
    out = te.compute((m, n), lambda i, j: te.max(total[i, j] + bias[j], 0), "out")
    return [a, b, bias], [out], lambda a, b, bias: [np.maximum(a @ b + bias, 0)]


def convolution(height, width, channels):
    x, w = te.placeholder((channels, height, width), name="x"), te.placeholder((2, channels, 3, 3))

    def pad(c, i, j):
        is_inside = te.all(i >= 1, i <= height, j >= 1, j <= width)
        return te.if_then_else(is_inside, x[c, i - 1, j - 1], 0)

    padded = te.compute((channels, height + 3, width + 3), pad, "padded")
    c, p, q = te.reduce_axis((0, channels)), te.reduce_axis((0, 3)), te.reduce_axis((-1, 2))
    out = te.compute(
        (2, (height + 1) // 2, width),
        lambda o, i, j: te.sum(padded[c, 2 * i + p, j + q + 1] * w[o, c, p, q + 1], [c, p, q]),
        "out",
    )

    def reference(x, w):
        windows = sliding_window_view(np.pad(x, [(0, 0), (1, 2), (1, 2)]), (3, 3), (1, 2))
        return [np.einsum("cijpq,ocpq->oij", windows[:, :-1:2, :-1], w)]

    return [x, w], [out], reference


def softmax_like(rows, columns, _):
    x = te.placeholder((rows, columns), name="x")
    p, q = te.reduce_axis((0, columns), "p"), te.reduce_axis((0, columns), "q")
    top = te.compute((rows,), lambda i: te.max(x[i, p], axis=p), "top")
    gap = te.compute(x.shape, lambda i, j: te.abs(x[i, j] - top[i]), "gap")
    total = te.compute((rows,), lambda i: te.sum(gap[i, q], q), "total")
    out = te.compute(x.shape, lambda i, j: gap[i, j] / (total[i] + 1), "out")

    def reference(x):
        gap = np.abs(x - x.max(1, keepdims=True, initial=-np.inf))
        return [gap / (gap.sum(1, keepdims=True) + 1)]

    return [x], [out], reference


def transposes(a, b, c):
    x = te.placeholder((a, b, c), "float64", "x")
    turned = te.compute((c, a, b), lambda k, i, j: x[i, b - 1 - j, k] * 2, "turned")
    flat = te.compute((a * b, c), lambda f, k: turned[k, f // b, f % b] + 1, "flat")
    out = te.compute((c, b, a), lambda k, j, i: flat[i * b + j, c - 1 - k].astype("int16"), "out")
    return [x], [out], lambda x: [(x[:, ::-1, ::-1] * 2 + 1).T.astype("int16")]


def stencils(rows, columns, _):
    x = te.placeholder((rows + 2, columns + 3), "int32", "x")
    across = te.compute((rows + 2, columns + 1), lambda i, j: x[i, j] - x[i, j + 2], "across")
    down = te.compute((rows, columns + 1), lambda i, j: across[i, j] * across[i + 2, j], "down")
    out = te.compute(
        (rows, columns), lambda i, j: down[i, j + 1] + down[te.max(i - 1, 0), j] + j, "out"
    )

    def reference(x):
        across = x[:, :-2] - x[:, 2:]
        down = across[:-2] * across[2:]
        above = down[np.maximum(np.arange(len(down)) - 1, 0), :-1]
        return [down[:, 1:] + above + np.arange(above.shape[1], dtype="int32")]

    return [x], [out], reference


def resampling(a, b, c):
    """Indices that are not affine or come from data, a concatenation, and two outputs."""
    x, picks = te.placeholder((a, b), name="x"), te.placeholder((c,), "int32", "picks")
    twice = te.compute((a + 4, b), lambda i, j: te.if_then_else(i < a, x[i, j] * 2, 1), "twice")
    rows = te.compute((c, 2 * b), lambda i, j: twice[te.abs(picks[i]), j // 2] + 1, "rows")
    joined = te.compute(
        (c, 3 * b), lambda i, j: te.if_then_else(j < b, twice[1, j], rows[i, j - b]), "joined"
    )
    out = te.compute(joined.shape, lambda i, j: joined[i, (j + 1) % (3 * b)], "out")
    r = te.reduce_axis((1, a + 1), "r")
    least = te.compute((b,), lambda j: te.min(x[r - 1, j], axis=r), "least")

    def reference(x, picks):
        twice = np.pad(x * 2, [(0, 4), (0, 0)], constant_values=1)
        rows = twice[np.abs(picks)].repeat(2, 1) + 1
        joined = np.hstack([np.tile(twice[1], (len(picks), 1)), rows])
        return [np.roll(joined, -1, 1), x.min(0, initial=np.inf)]

    return [x, picks], [out, least], reference


FORMULAS = [matmul, convolution, softmax_like, transposes, stencils, resampling]


def add_stages(schedule, chance):
    for _ in range(chance.randrange(3)):
        stage = chance.choice(schedule.stages)
        tensor, choice = stage.op.tensor, chance.randrange(3)
        with suppress(te.ScheduleError):
            if choice == 0:
                schedule.cache_write(tensor, "local")
            elif choice == 1 and stage.op.input_tensors:
                schedule.cache_read(chance.choice(stage.op.input_tensors), "local", [tensor])
            elif reducing := [s for s in schedule.stages if s.op.reducer]:
                stage = chance.choice(reducing)
                split(stage, chance.choice([a for a in stage.leaves if a.is_reduction]), chance)
                axis = chance.choice([a for a in stage.leaves if a.is_reduction])
                schedule.rfactor(stage.op.tensor, axis, chance.choice([0, 1, -1]))


def split(stage, axis, chance):
    amount = {chance.choice(["factor", "factor", "nparts"]): chance.choice([1, 2, 3, 4, 5, 8, 16])}
    outer, _ = stage.split(axis, **amount, tail=chance.choice(["peel", "mask", "halve"]))
    if chance.random() < 0.25:  # tails of tails
        split(stage, outer, chance)


def rearrange_loops(stage, chance):
    for _ in range(chance.randrange(5)):
        choice, position = chance.randrange(4), chance.randrange(len(stage.leaves))
        with suppress(te.ScheduleError):
            if choice < 2:
                split(stage, stage.leaves[position], chance)
            elif choice == 2:
                stage.fuse(*stage.leaves[position : position + 2])
            else:
                stage.reorder(*chance.sample(stage.leaves, len(stage.leaves)))


def attempt(schedule, arguments, stage, primitive, *values, **options):
    """Apply a primitive, and take it back if the schedule is then refused."""
    before = {k: v.copy() if isinstance(v, list | dict) else v for k, v in vars(stage).items()}
    try:
        getattr(stage, primitive)(*values, **options)
        te.lower(schedule, arguments)
    except te.ScheduleError:
        vars(stage).update(before)


def with_margins(array):
    """A copy of the array in the middle of a larger one, and the two margins."""
    whole = np.full(array.size + 2 * MARGIN, SENTINEL, array.dtype)
    inside = whole[MARGIN:-MARGIN].reshape(array.shape)
    inside[...] = array
    return inside, [whole[:MARGIN], whole[-MARGIN:]]


def assert_right(kernel, formula, sizes, loops, seed):
    """Inputs are small whole numbers, so sums are exact in any order and results must be equal."""
    numbers = np.random.default_rng(seed)
    choices = [[size] if isinstance(size, int) else [0, 1, 4, 17] for size in sizes]
    for actual_sizes in product(*choices):
        inputs, _, reference = formula(*actual_sizes)
        arrays = [numbers.integers(-3, 4, tensor.shape).astype(tensor.dtype) for tensor in inputs]
        expected = reference(*arrays)
        results = [with_margins(np.full_like(array, SENTINEL)) for array in expected]
        kernel(*(with_margins(array)[0] for array in arrays), *(array for array, _ in results))
        for (actual, margins), wanted in zip(results, expected, strict=True):
            assert np.array_equal(actual, wanted), f"at sizes {actual_sizes}:\n{loops}"
            assert np.all(np.equal(margins, SENTINEL)), f"at sizes {actual_sizes}:\n{loops}"


def random_sizes(seed, chance):
    is_open = [seed % 2 and chance.random() < 0.7 for _ in range(3)]
    return [te.var(f"n{i}") if is_open[i] else chance.choice([1, 2, 5, 7, 8, 19]) for i in range(3)]
