"""The interface between generated code and the runtime.

Saved models depend on it for ever: fields may be added at the end, but never changed or moved.

    void entry(Context *, void *buffers[], int64 sizes[])
    void parallel(Context *, task, void *closure, int64 count)
    void task(Context *, void *closure, int64 begin, int64 end, int64 thread)
    void grow(Context *, int64 slot, int64 bytes)
    int64 device(Context *, int64 words[], int64 count)
    int64 attend(Context *)

`MEASURE` fills one int64 buffer with: the number, from 1, of the first requirement that the sizes
break, or 0; the bytes of the arena, the shared scratch and one thread's scratch; each output's
dimensions; with state, the capacity and the journal length that the run needs; and each step's
operation count. `RUN` takes the arena, the program's operands, its results, any buffers of its
state and the weights.

What depends on the data is not known to `MEASURE`, and lives in heap slots. Such an output has
negative dimensions there. In its place `RUN` takes an int64 buffer, and fills that with the slot
that holds the output and then its dimensions. If its rank varies, the first of those may be
`NO_AXIS`.

In a program for a GPU, the entry points still run on the host. The addresses that they pass around
are the device's, except for those int64 buffers and the `HOST_SLOTS`, and they reach the device
only through `Command`s.
"""

import ctypes
from enum import IntEnum

MEASURE = "tilewright_measure"
RUN = "tilewright_run"
MEASURED_TOTALS = 4  # how many of the measured numbers come before the dimensions
MEASURED_NEEDS = 2  # how many follow the dimensions, in a program with state
NO_AXIS = -1
SCRATCH_SLOT, STAGING_SLOT = HOST_SLOTS = (0, 1)
# A GPU's kernel reports a failed check as its step times this, plus the check's number.
CODES_PER_STEP = 256
# A lower number is that of one of the step's nodes. From here on, it is that of a step's message.
FIRST_MESSAGE = 64


class Command(IntEnum):
    """The first word of a request to the device."""

    LAUNCH = 0  # step, kernel, the grid's three extents, sizes..., addresses...
    DOWNLOAD = 1  # step or -1, bytes, the host's address, the device's address
    UPLOAD = 2  # the same
    CALL = 3  # of a function in Python, from any program's kernel: see `callbacks`


class Context(ctypes.Structure):
    _fields_ = (
        ("parallel", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("shared_scratch", ctypes.c_void_p),
        ("thread_scratch", ctypes.c_void_p),
        ("thread_scratch_stride", ctypes.c_int64),
        # If not null: the last reading of the cycle counter, and then each step's total.
        ("ticks", ctypes.c_void_p),
        # The number, from 1, of a kernel's failed check, or minus that of a broken requirement.
        ("error", ctypes.c_int64),
        ("step", ctypes.c_int64),  # the last one that ran
        ("heap", ctypes.c_void_p),  # for each slot, its address and its capacity in bytes
        # Enlarges a slot and keeps its content. If it does not, the run stops.
        ("grow", ctypes.c_void_p),
        ("device", ctypes.c_void_p),  # carries out a command; unless it gives 0, the run stops
        # Points to an int64. While that is not 0, long loops in any thread call `attend`, which
        # may set the error, and gives it.
        ("alarm", ctypes.c_void_p),
        ("attend", ctypes.c_void_p),
        ("owner", ctypes.c_void_p),  # for the runtime's own use
    )


OFFSETS = {name: getattr(Context, name).offset for name, *_ in Context._fields_}
Entry = ctypes.CFUNCTYPE(None, ctypes.POINTER(Context), ctypes.c_void_p, ctypes.c_void_p)
