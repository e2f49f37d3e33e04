"""One layer of attention on a cache, and its result by NumPy."""

import numpy as np
from models import Net, assert_close


def attended(queries, keys, values, mask=0):
    members = queries.shape[1] // keys.shape[1]
    keys, values = (np.repeat(np.float64(x), members, axis=1) for x in (keys, values))
    scores = np.float32(queries @ keys.swapaxes(2, 3) / queries.shape[3] ** 0.5) + mask
    with np.errstate(invalid="ignore"):
        powers = np.exp(scores - scores.max(axis=3, keepdims=True, initial=-np.inf))
        return np.float32(np.nan_to_num(powers / powers.sum(axis=3, keepdims=True)) @ values)


class Layer:
    def __init__(self, heads, groups, depth, features, dtype=np.float32, mask_heads=None):
        self.net = net = Net(23)
        self.shapes = [(heads, depth), (groups, depth), (groups, features)]
        self.dtypes = np.float32, dtype, dtype
        self.names = [
            net.input(x, ("batch", x.shape[1], length, x.shape[3]))
            for x, length in zip(self.arrays(1, 1), ("count", "length", "length"), strict=True)
        ]
        operands = [net.Cast(name, to=1) for name in self.names]
        if mask_heads:
            shape = ("batch", mask_heads, "count", "length")
            self.names.append(net.input(net.normal(2, mask_heads, 1, 1), shape))
        self.result = net.Attention(*operands, *self.names[3:])
        self.model = net.model(self.result)

    def arrays(self, count, length):
        sizes = zip(self.shapes, (count, length, length), self.dtypes, strict=True)
        return [self.net.normal(2, h, n, d).astype(dtype) for (h, d), n, dtype in sizes]

    def run(self, module, arrays):
        return module.run(dict(zip(self.names, arrays, strict=True)))[self.result]

    def check(self, module, count, length, *mask):
        arrays = [*self.arrays(count, length), *mask]
        assert_close(self.run(module, arrays), attended(*arrays), scale=1)
