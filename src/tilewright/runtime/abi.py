"""The interface between generated code and the runtime.

Saved models depend on it for ever: fields may be added at the end, but never changed or moved.

    void entry(Context *, void *buffers[], int64 sizes[])
    void parallel(Context *, task, void *closure, int64 count)
    void task(Context *, void *closure, int64 begin, int64 end, int64 thread)

`MEASURE` fills one int64 buffer with: the number, from 1, of the first requirement that the sizes
break, or 0; the bytes of the arena, the shared scratch and one thread's scratch; each output's
dimensions; and each kernel's operation count. `RUN` takes the arena, the inputs, the outputs and
the weights.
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
        # If not null, receives the cycle counter at the start and after each kernel.
        ("ticks", ctypes.c_void_p),
        # A kernel that fails sets this to the number of its check, from 1. The run then stops.
        ("error", ctypes.c_int64),
        # One more than the number of kernels that have run. It starts at 0.
        ("step", ctypes.c_int64),
    )


Entry = ctypes.CFUNCTYPE(None, ctypes.POINTER(Context), ctypes.c_void_p, ctypes.c_void_p)
