"""A seeded generator of graphs with awkward shapes, mixed types and shared values.

It runs each step in ONNX Runtime as it goes, so it knows every shape and keeps only valid nodes.
Half of the graphs have open sizes, and further feeds in which those are 0, 1 or unequal.
"""

import math
import random
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnxruntime
from models import Net
from onnx import TensorProto, helper
from random_steps import SIZE_STEPS, SIZES, STEPS

MOST_ELEMENTS = 40_000
GROWN = "the sizes that it was grown with"


@dataclass
class Value:
    name: str
    arrays: dict[str, np.ndarray]  # for each feed that ONNX Runtime has run so far
    is_exact: bool

    @property
    def shape(self):
        return self.arrays[GROWN].shape

    @property
    def rank(self):
        return len(self.shape)

    @property
    def steady_shape(self):
        """With 1 for each size that differs between the feeds."""
        shapes = [array.shape for array in self.arrays.values() if array.ndim == self.rank]
        return [sizes[0] if len(set(sizes)) == 1 else 1 for sizes in zip(*shapes, strict=True)]

    @property
    def is_finite(self):
        return all(np.isfinite(array).all() for array in self.arrays.values())


class Generator:
    def __init__(self, seed):
        self.net, self.chance = Net(19, seed), random.Random(seed)
        shape = self.chance.choices(SIZES, k=self.chance.choice((1, 2, 3, 3, 4, 4, 4)))
        while math.prod(shape) > MOST_ELEMENTS // 4:
            shape[shape.index(max(shape))] = 3
        declared, shapes, self.steps = [shape, shape], {GROWN: [shape, shape]}, STEPS + SIZE_STEPS
        if self.chance.random() < 0.5:
            declared = self.opened(shape)
            shapes |= self.other_shapes(shape, declared)
            self.steps += SIZE_STEPS
        self.feeds, self.values = {label: {} for label in shapes}, []
        for number in range(2):
            arrays = {label: self.net.normal(*pair[number]) for label, pair in shapes.items()}
            name = self.net.input(arrays[GROWN], declared[number])
            self.values.append(Value(name, arrays, True))
            for label, array in arrays.items():
                self.feeds[label][name] = array
        self.running = list(self.feeds)  # those that ONNX Runtime has not refused
        self.dead_ends = []

    def opened(self, shape):
        """Two inputs' shapes. Sizes share a name, on one axis or across axes, or they do not."""
        first, second = list(shape), list(shape)
        count = min(len(shape), self.chance.choice((1, 1, 2, 2, 3, 4)))
        for axis in self.chance.sample(range(len(shape)), count):
            name = f"n{axis}"
            pairs = [(name, name)] * 3 + [(name, f"m{axis}"), (None, None), ("n", "n")]
            first[axis], second[axis] = self.chance.choice([*pairs, (name, shape[axis])])
        return self.chance.sample([first, second], 2)

    def other_shapes(self, shape, declared):
        axes = [a for a in range(len(shape)) if any(sizes[a] != shape[a] for sizes in declared)]

        def some(*sizes):
            chosen = self.chance.sample(axes, self.chance.randint(1, len(axes)))
            return {axis: self.chance.choice(sizes) for axis in chosen}

        def changed(*changes):
            return [
                [n if sizes[axis] == n else change.get(axis, n) for axis, n in enumerate(shape)]
                for sizes, change in zip(declared, changes, strict=True)
            ]

        others, ones, zeros = some(2, 3, 6, 9), some(1), some(0)
        return {
            "other sizes": changed(others, others),
            "ones": changed(ones, ones),
            "ones in one input": changed(*self.chance.sample([some(1), {}], 2)),
            "zeros": changed(zeros, zeros),
            "zeros against ones": changed(*self.chance.sample([zeros, dict.fromkeys(zeros, 1)], 2)),
            "unequal sizes": changed(some(0, 1, 2, 3, 6), some(1, 2, 4, 9)),
        }

    def graph(self, length):
        """A model, and its runs: a label, a feed, and the outputs unless ONNX Runtime refuses."""
        for _ in range(8 * length):
            if len(self.values) < length + 2:
                self.grow()
        made = self.values[2:]
        chosen = [*made[-1:], *self.chance.sample(made, min(len(made), 2)), *self.dead_ends[:1]]
        runs = [
            (
                label,
                self.net.feed | feed,
                {v.name: v.arrays[label] for v in chosen} if label in self.running else None,
            )
            for label, feed in self.feeds.items()
        ]
        return self.net.model(*dict.fromkeys(value.name for value in chosen)), runs

    def grow(self):
        net, (step, keeps_exact) = self.net, self.chance.choice(self.steps)
        x = self.chance.choice(self.values[-3:])
        self.read, self.distrusted, lists = [x], set(), (net.nodes, net.inputs, net.constants)
        lengths = list(map(len, lists))
        try:
            name = step(self, net, x)
            arrays = self.results(name)
        except Exception:  # the step does not suit this value
            arrays = {}
        is_exact = keeps_exact and all(value.is_exact for value in self.read)
        if self.is_worth_keeping(arrays, is_exact):
            value, self.running = Value(name, arrays, is_exact), list(arrays)
            # An empty reduction may be infinite, and operators differ on the NaN that would follow.
            (self.values if value.is_finite else self.dead_ends).append(value)
            return
        for feed in (net.feed, *self.feeds.values()):
            for added in net.inputs[lengths[1] :]:
                feed.pop(added.name, None)
        for entries, length in zip(lists, lengths, strict=True):
            del entries[length:]

    def results(self, name):
        """ONNX Runtime's, with none of its own rewrites, for each feed that it runs."""
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.enable_mem_reuse = False  # which counts on sizes of one name being equal
        session = onnxruntime.InferenceSession(self.net.model(name).SerializeToString(), options)
        arrays = {}
        for label in (label for label in self.running if label not in self.distrusted):
            with suppress(Exception):  # its errors have no base of their own
                (arrays[label],) = session.run(None, self.net.feed | self.feeds[label])
            if GROWN not in arrays:
                break
        return arrays

    def is_worth_keeping(self, arrays, is_exact):
        if GROWN not in arrays or not arrays[GROWN].any():
            return False
        for label, array in arrays.items():
            is_unrounded = is_exact or any(not value.arrays[label].any() for value in self.read)
            largest = abs(array[np.isfinite(array)]).max(initial=0)
            # Tiny results are mostly cancellation, and huge ones swamp what follows.
            is_sound = 0.05 < largest < 30 or not array.size or (largest == 0 and is_unrounded)
            if array.size > MOST_ELEMENTS or not is_sound:
                return False
        # A refused feed tests only that we do not crash, so most must last.
        return self.chance.random() < 0.4 ** (len(self.running) - len(arrays))

    def distrust(self, applies, *values):
        """Count a feed as refused if a rule explains why we need not match ONNX Runtime."""
        for label in self.running:
            if applies(*(value.arrays[label] for value in values)):
                self.distrusted.add(label)

    def axis(self, x):
        return self.chance.randrange(-x.rank, x.rank)

    def other(self, x):
        """Any tensor, but mostly one that broadcasts with `x` as the graph is grown."""
        others = [value for value in self.values if value is not x]
        fitting = [value for value in others if broadcast(value.shape, x.shape)]
        self.read.append(self.chance.choice(fitting * 4 + others))
        return self.read[-1]

    def partner(self, x):
        """A tensor or a constant that broadcasts with `x`."""
        if self.chance.random() < 0.5:
            self.read.append(self.chance.choice([v for v in self.values if v.shape == x.shape]))
            return self.read[-1].name
        sizes = x.shape if self.chance.random() < 0.3 else x.steady_shape
        shape = [self.chance.choice((1, size)) for size in sizes]
        return self.net.normal(*shape[self.chance.randint(0, x.rank) :])

    def default(self, shape):
        """An initializer that is also an input, which only some feeds give."""
        name = self.net.constant(self.net.normal(*shape))
        self.net.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        for feed in self.feeds.values():
            if self.chance.random() < 0.5:
                feed[name] = self.net.normal(*shape)
        return name

    def exact(self, x):
        assert x.is_exact
        return x.name

    def window(self, x):
        rank, choose = x.rank - 2, self.chance.choices
        taps = choose((1, 2, 3, 3), k=rank)
        pads = [self.chance.randrange(size) for size in 2 * taps]
        return {"kernel_shape": taps, "strides": choose((1, 1, 2), k=rank), "pads": pads}

    def weights(self, *shape, fan_in):
        array = self.net.normal(*shape, scale=fan_in**-0.5)
        return self.net.input(array) if self.chance.random() < 0.15 else array


def broadcast(first, second):
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))
