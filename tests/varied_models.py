"""Small models that need more than one program, or more than tensors, for every interface."""

import numpy as np
from models import floats, parsed

# Its sizes may be unequal, `w` is a default, and the rank of `kept` depends on the data.
FLEXIBLE = """g (float[n, 2] x, float[n, 2] y, float[2, 2] w) => (product, kept)
<float[2, 2] w = {1, 2, 3, 4}, float ten = {10}, int64[1] last = {1}> {
  sum = Add(x, y)  product = MatMul(sum, w)
  top = ReduceMax<keepdims = 0>(x, last)  is_large = Greater(top, ten)
  found = NonZero(is_large)  kept = Squeeze(found)
}"""
STRUCTURED = """g (seq(float[k]) s, optional(float[2]) o, float[n] x) => (longer, joined, maybe) {
  longer = SequenceInsert(s, x)  joined = ConcatFromSequence<axis = 0>(longer)
  maybe = Identity(o)
}"""
# The numbers in `noise` follow from a seed, and those in `fresh` do not.
DRAWING = """g (float[n] x, float[n] y) => (sum, noise, fresh) {
  sum = Add(x, y)  noise = RandomUniformLike<seed = 3.0>(sum)  fresh = RandomUniformLike(sum)
}"""


def flexible():
    """The model, and runs with equal and unequal sizes that find two, one and no rows."""
    x = np.float32([[11, 0], [1, 2], [0, 12]])
    pairs = (x, floats(3, 2)), (x[:1], floats(4, 2)), (floats(5, 2), floats(1, 2))
    return parsed(FLEXIBLE), [{"x": x, "y": y} for x, y in pairs]


def structured():
    first = {"s": [floats(2), floats(3)], "o": floats(2), "x": floats(4)}
    return parsed(STRUCTURED), [first, {"s": [], "x": floats(1)}]


def drawing():
    """The second run needs the fallback."""
    return parsed(DRAWING), [{"x": floats(n), "y": floats(40)} for n in (40, 1, 40, 40)]


def assert_draws_like(actual, expected):
    """Each is the outputs of `drawing`'s runs, by a module of its own."""
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours["noise"], theirs["noise"])
    drawn = [run["noise"] for run in actual] + [run["fresh"] for run in (*actual, *expected)]
    assert len({numbers.tobytes() for numbers in drawn}) == len(drawn)
