"""The terms in which an entry point speaks of memory. A place is the first byte of a tensor."""

from tilewright import dtypes
from tilewright.loops import index
from tilewright.loops.expr import Buffer, Load, Size
from tilewright.loops.stmt import Request, Service, View


def byte_buffer(name: str) -> Buffer:
    """Memory that the runtime provides, and whose length the entry points need not know."""
    return Buffer(name, (0,), "uint8")


def place(buffer: Buffer, offset: Size = 0) -> Load:
    return Load(buffer, (index.of(offset),))


def element(start: Load, position: Size, dtype: str) -> Load:
    """An element of the array whose first byte is `start`."""
    offset = start.operands[0] // dtypes.byte_width(dtype)
    return place(View(start.buffer, dtype), offset + position)


def request(service: Service, *numbers: Size) -> Request:
    return Request(service, tuple(map(index.of, numbers)))
