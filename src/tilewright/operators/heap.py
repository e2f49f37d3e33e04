"""A binary heap in loop IR, and the order in which values are ranked."""

from collections.abc import Callable, Sequence

from tilewright import dtypes
from tilewright.loops import arithmetic, index
from tilewright.loops.arithmetic import bitwise, select
from tilewright.loops.builder import Code
from tilewright.loops.expr import Expr, Size

Entry = Sequence[Expr]


def sort_key(value: Expr, *, descending: bool = False) -> Expr:
    """An integer that orders as the value does. NaN is the greatest, and -0 equals 0."""
    key = value.astype("uint8") if value.dtype == dtypes.BOOL else value
    if dtypes.is_float(value.dtype):
        bits = arithmetic.reinterpret(value, value.dtype.replace("float", "int"))
        greatest = dtypes.value_range(bits.dtype)[1]
        magnitude = bitwise("bit_and", bits, greatest)
        signed = select(bits < 0, -magnitude, magnitude)
        key = select(arithmetic.not_equal(value, value), greatest, signed)
    return bitwise("bit_xor", key, sum(dtypes.value_range(key.dtype))) if descending else key


def follows(first: Entry, second: Entry) -> Expr:
    """The order of (key, position) entries, in which equal keys keep their places."""
    return (first[0] > second[0]) | (arithmetic.equal(first[0], second[0]) & (first[1] > second[1]))


class Heap:
    """Its root is the entry that `is_above` every other. An entry has a field of each type."""

    def __init__(
        self,
        code: Code,
        capacity: Size,
        fields: Sequence[str],
        is_above: Callable[[Entry, Entry], Expr] = follows,
    ) -> None:
        self._code, self._is_above = code, is_above
        self._fields = [code.array((capacity,), dtype, "heap") for dtype in fields]

    def __getitem__(self, slot: Size) -> Entry:
        return [field[slot] for field in self._fields]

    def put(self, slot: Size, entry: Entry) -> None:
        for field, value in zip(self[slot], entry, strict=True):
            self._code.store(field, value)

    def arrange(self, size: Size) -> None:
        """Make a heap of the first `size` entries, in linear time."""
        with self._code.count(0, size // 2) as done:
            slot = size // 2 - 1 - done
            self.sink(self[slot], slot, size)

    def sink(self, entry: Entry, slot: Size, size: Size) -> None:
        """Replace the entry in `slot`, and restore the order below it."""
        code = self._code
        held = [code.variable(value, "held") for value in entry]
        hole, child = code.variable(slot, "hole"), code.variable(2 * slot + 1, "child")
        with code.repeat_while(child < size):
            sibling = code.variable(index.minimum(child + 1, size - 1), "sibling")
            code.store(child, select(self._is_above(self[sibling], self[child]), sibling, child))
            rises = code.variable(self._is_above(self[child], held), "rises")
            with code.when(rises):
                self.put(hole, self[child])
                code.store(hole, child)
            code.store(child, select(rises, 2 * child + 1, size))
        self.put(hole, held)

    def sort(self, size: Size) -> None:
        """Turn the heap into a list that ends with its root."""
        with self._code.count(1, size) as done:
            last = size - done
            root = [self._code.variable(value, "root") for value in self[0]]
            self.sink(self[last], 0, last)
            self.put(last, root)
