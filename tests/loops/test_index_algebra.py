"""Simplified indices have the values that Python gives the unsimplified ones."""

import math
import operator
import random
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewright.loops import arithmetic, index
from tilewright.loops.expr import Call, Const, Sum, Var
from tilewright.loops.rewrite import substitute

PYTHON = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda *factors: math.prod(factors),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
}
ALGEBRA = {
    "add": index.add,
    "sub": index.subtract,
    "mul": index.multiply,
    "floordiv": index.floor_divide,
    "mod": index.floor_modulo,
    "min": index.minimum,
    "max": index.maximum,
    "lt": arithmetic.less,
    "le": arithmetic.less_equal,
    "eq": arithmetic.equal,
    "ne": arithmetic.not_equal,
}
N, M = Var("n"), Var("m")
LOOPS = [Var("i", 4), Var("j", 16), Var("k", 5, -2), Var("p", N), Var("q", N * M), Var("r", M + 1)]


def value_of(expression, point):
    """The value of a simplified expression, each of whose parts must keep its bounds."""
    values = [value_of(operand, point) for operand in expression.operands]
    match expression:
        case Const():
            result = expression.value
        case Var():
            result = point[expression]
        case Sum():
            result = sum(map(operator.mul, values, expression.coefficients), expression.constant)
        case Call():
            result = PYTHON[expression.function](*values)
    assert expression.low <= result <= expression.high, expression
    return result


def fold(tree, functions, leaf):
    if not isinstance(tree, tuple):
        return leaf(tree)
    return functions[tree[0]](*(fold(branch, functions, leaf) for branch in tree[1:]))


def random_tree(chance, depth):
    constant = chance.choice([-4, -1, 0, 1, 2, 2, 3, 4, 4, 8, 12, 16, 64])
    if depth == 0:
        return chance.choice([constant, N, M, *LOOPS, *LOOPS[:2]])
    function = chance.choice(["add", "sub", "mul", "floordiv", "mod"] * 2 + ["add", "min", "max"])
    left, right = random_tree(chance, depth - 1), random_tree(chance, chance.randrange(depth))
    if function in ("mul", "floordiv", "mod") and chance.random() < 0.8:
        right = chance.choice([constant] * 4 + [N, M, ("mul", N, M), ("mul", N, 4), ("add", M, 1)])
    return function, left, right


def random_point(chance):
    point = {N: chance.randint(1, 6), M: chance.randint(0, 5)}
    for loop in LOOPS:
        last = max(value_of(loop.extent, point) - 1, 0)
        point[loop] = loop.start + chance.choice([0, last, chance.randint(0, last)])
    return point


def check_trees(seed, count):
    chance = random.Random(seed)
    for _ in range(count):
        tree = random_tree(chance, chance.randint(1, 4))
        if chance.random() < 0.3:
            tree = (chance.choice(["lt", "le", "eq", "ne"]), tree, random_tree(chance, 1))
        simplified = fold(tree, ALGEBRA, index.of)
        for point in (random_point(chance) for _ in range(6)):
            if point[M] == 0 and LOOPS[4] in fold(
                tree, dict.fromkeys(PYTHON, set.union), lambda x: {x}
            ):
                continue  # that loop does not run
            try:
                expected = fold(tree, PYTHON, lambda leaf, point=point: point.get(leaf, leaf))
            except ZeroDivisionError:
                continue
            assert value_of(simplified, point) == expected, (tree, simplified, point)
            assert substitute(simplified, point).value == expected, (tree, simplified, point)


@pytest.mark.parametrize("seed", range(4))
def test_simplification_keeps_values_and_bounds(seed):
    check_trees(seed, 500)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(4, 14))
def test_many_simplifications(seed):
    check_trees(seed, 3000)


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_unravel_agrees_with_numpy_and_ravel_undoes_it(sizes, data):
    shape = tuple(Var("size") if data.draw(st.booleans()) else size for size in sizes)
    point = {v: size for v, size in zip(shape, sizes, strict=True) if isinstance(v, Var)}
    position = Var("position", index.product(shape))
    coordinates = index.unravel(position, shape)
    for point[position] in range(math.prod(sizes)):
        found = tuple(value_of(coordinate, point) for coordinate in coordinates)
        assert found == np.unravel_index(point[position], sizes)
        assert value_of(index.ravel(coordinates, shape), point) == point[position]


@pytest.mark.parametrize("shape", [(3, 5), (2, 7, 4), (N, 4), (3, N), (N, M), (N, 3, M)])
def test_reshaping_there_and_back_leaves_no_division(shape):
    position = Var("position", index.product(shape))
    assert index.ravel(index.unravel(position, shape), shape) is position
    loops = [Var("loop", size) for size in shape]
    assert all(map(operator.is_, index.unravel(index.ravel(loops, shape), shape), loops))


def test_ceil_divide():
    for size, step in product(range(20), range(1, 6)):
        assert index.ceil_divide(size, step) == math.ceil(size / step)
        assert value_of(index.ceil_divide(N, step), {N: size}) == math.ceil(size / step)


def test_strides():
    i, j = LOOPS[:2]
    assert index.stride_of(3 * i + j, i) == 3
    assert index.stride_of(N * i + j, i) is N
    assert index.stride_of(j // 2, i) == 0
    assert index.stride_of(j // 2, j) is None
    assert index.stride_of(i * i, i) is None
