"""The interface between generated code and the runtime.

Saved models depend on it for ever: fields may be added at the end, but never changed or moved.

    void entry(Context *, void *buffers[], int64 sizes[])
    void parallel(Context *, task, void *closure, int64 count)
    void task(Context *, void *closure, int64 begin, int64 end, int64 thread)
    void grow(Context *, int64 slot, int64 bytes)

`MEASURE` fills one int64 buffer with: the number, from 1, of the first requirement that the sizes
break, or 0; the bytes of the arena, the shared scratch and one thread's scratch; each output's
dimensions; and each step's operation count. `RUN` takes the arena, the inputs, the outputs and
the weights.

What depends on the data is not known to `MEASURE`, and lives in heap slots. Such an output has
negative dimensions there. In its place `RUN` takes an int64 buffer, and fills that with the slot
that holds the output and then its dimensions.
"""

import ctypes

MEASURE = "tilewright_measure"
RUN = "tilewright_run"
MEASURED_TOTALS = 4  # how many of the measured numbers come before the dimensions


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
    )


Entry = ctypes.CFUNCTYPE(None, ctypes.POINTER(Context), ctypes.c_void_p, ctypes.c_void_p)
Grow = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
