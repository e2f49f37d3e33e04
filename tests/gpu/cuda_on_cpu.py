"""A stand-in for NVIDIA's driver library, behind the real cuda-bindings.

It checks each call as the driver would, keeps a log, and runs kernels by compiling their CUDA
source for the CPU. The signatures are those of cuda.h.
"""

import atexit
import ctypes
import itertools
import re
import struct
import subprocess
import threading
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

import numpy as np

INVALID_VALUE, OUT_OF_MEMORY, NO_BINARY_FOR_GPU, UNSUPPORTED_PTX_VERSION = 1, 2, 209, 222
# What the driver's clock gains with each kernel, and with each call from the host.
KERNEL_MILLISECONDS, _CALL_MILLISECONDS = 2, 1
_JETSONS = (87, 110)
_PTX_VERSION = re.compile(rb"^\.version (\d+)\.(\d+)$", re.MULTILINE)
_WORD, _INT = POINTER(c_uint64), POINTER(c_int)
_FINDER = """
void* (*find)(const char*);
extern "C" int cuGetProcAddress_v2(const char* name, void** result, int, long, void*) {
  return *result = find(name), 0;
}
"""
_FUNCTIONS = {}


class _NodeParameters(ctypes.Structure):
    _fields_ = (
        ("function", c_uint64),
        ("shape", c_uint * 6),
        ("shared_bytes", c_uint),
        ("values", POINTER(_WORD)),
        ("extra", c_void_p),
    )


def _serves(name, *types, in_context=True):
    def register(method):
        _FUNCTIONS[name] = method, types, in_context
        return method

    return register


def _shared_library(source, path, *flags):
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", *flags, "-xc++", "-", "-o", path]
    subprocess.run(command, input=source.encode(), check=True)
    return ctypes.CDLL(str(path))


class Driver:
    """There can be only one in a process."""

    def __init__(self, folder):
        self._sources = {}  # with their architectures, by the code that NVRTC made of them
        self.calls, self.faults, self.loaded, self.grids = [], [], [], []
        self.runs_kernels, self._clock = True, 0
        self.version, self.architecture, self.free_bytes = 13_000, 80, 1 << 30
        self.memories, self.objects, self._numbers = {}, {}, itertools.count(1)
        self._folder, self._local, self._is_initialised = folder, threading.local(), False
        self._running = threading.Lock()
        self._callbacks = {name: self._callback(name, *_FUNCTIONS[name]) for name in _FUNCTIONS}
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._callbacks.get(name.decode()), c_void_p).value
        )
        # A module's finaliser may call the driver at any time, so it must outlive every fixture.
        atexit.register(lambda: self)
        library = _shared_library(_FINDER, folder / "libcuda.so.1", "-Wl,-soname,libcuda.so.1")
        c_void_p.in_dll(library, "find").value = ctypes.cast(self._find, c_void_p).value

    def _callback(self, name, method, types, in_context):
        def call(*arguments):
            try:
                assert self._is_initialised or name in ("cuInit", "cuDriverGetVersion")
                assert not in_context or getattr(self._local, "depth", 0), "no current context"
                if not name.startswith("cuCtx"):
                    self.calls.append(name)
                self._clock += _CALL_MILLISECONDS
                return method(self, *arguments) or 0
            except Exception as error:
                self.faults.append(f"{name}: {error!r}")
                return INVALID_VALUE

        return ctypes.CFUNCTYPE(c_int, *types)(call)

    def _create(self, handle, kind, value=None):
        handle[0] = next(self._numbers)
        self.objects[kind, handle[0]] = value

    def _inside(self, address, size=0):
        blocks = list(self.memories.items())
        assert any(start <= address <= start + len(b) - size for start, b in blocks), (
            "stray address"
        )
        return address

    def remember(self, forms, source):
        architecture = int(re.search(rb"\.target sm_(\d+)", forms["ptx"])[1])
        for code in (forms["cubin"], _PTX_VERSION.sub(b"", forms["ptx"])):
            self._sources[code] = source, architecture

    def device_array(self, values):
        """A NumPy array whose memory counts as the device's."""
        address = c_uint64()
        self._allocate(ctypes.pointer(address), values.nbytes)
        array = self.memories[address.value].view(values.dtype).reshape(values.shape)
        array[...] = values
        return array

    @_serves("cuInit", c_uint, in_context=False)
    def _initialise(self, flags):
        self._is_initialised = flags == 0

    @_serves("cuDriverGetVersion", _INT, in_context=False)
    def _version(self, result):
        result[0] = self.version

    @_serves("cuDeviceGetCount", _INT, in_context=False)
    def _count(self, result):
        result[0] = 1

    @_serves("cuDeviceGet", _INT, c_int, in_context=False)
    def _device(self, result, number):
        result[0] = [0][number]

    @_serves("cuDeviceGetName", c_void_p, c_int, c_int, in_context=False)
    def _name(self, result, length, device):
        ctypes.memmove(result, b"Stand-in GPU\0", 13)

    @_serves("cuDeviceGetAttribute", _INT, c_int, c_int, in_context=False)
    def _attribute(self, result, which, device):
        major, minor = divmod(self.architecture, 10)
        result[0] = {1: 1024, 8: 48 << 10, 16: 20, 75: major, 76: minor}[which]

    @_serves("cuDevicePrimaryCtxRetain", _WORD, c_int, in_context=False)
    def _context(self, handle, device):
        self._create(handle, "context")

    @_serves("cuCtxPushCurrent", c_uint64, in_context=False)
    def _push(self, context):
        assert ("context", context) in self.objects
        self._local.depth = getattr(self._local, "depth", 0) + 1

    @_serves("cuCtxPopCurrent", _WORD)
    def _pop(self, context):
        self._local.depth -= 1

    @_serves("cuMemAlloc", _WORD, c_size_t)
    def _allocate(self, address, size):
        assert size > 0
        if size > self.free_bytes:
            return OUT_OF_MEMORY
        block = np.full(size + 256, 0xFF, np.uint8)  # as floats, NaN
        block = block[-block.ctypes.data % 256 :][:size]
        address[0] = block.ctypes.data
        self.memories[address[0]] = block
        return 0

    @_serves("cuMemFree", c_uint64)
    def _free(self, address):
        del self.memories[address]

    @_serves("cuMemcpyHtoDAsync", c_uint64, c_uint64, c_size_t, c_uint64)
    def _upload(self, destination, source, size, stream):
        self._synchronise(stream)
        ctypes.memmove(self._inside(destination, size), source, size)

    @_serves("cuMemcpyDtoHAsync", c_uint64, c_uint64, c_size_t, c_uint64)
    def _download(self, destination, source, size, stream):
        self._synchronise(stream)
        ctypes.memmove(destination, self._inside(source, size), size)

    @_serves("cuMemcpyDtoDAsync", c_uint64, c_uint64, c_size_t, c_uint64)
    def _copy(self, destination, source, size, stream):
        self._upload(destination, self._inside(source, size), size, stream)

    @_serves("cuStreamCreate", _WORD, c_uint)
    def _stream(self, handle, flags):
        self._create(handle, "stream")

    @_serves("cuStreamSynchronize", c_uint64)
    def _synchronise(self, stream):
        assert ("stream", stream) in self.objects

    @_serves("cuModuleLoadData", _WORD, c_void_p)
    def _module(self, handle, image):
        header = ctypes.string_at(image, 64)
        is_cubin = header.startswith(b"\x7fELF")
        if is_cubin:
            segments, sections = struct.unpack_from("<QQ", header, 32)
            sizes = struct.unpack_from("<4H", header, 54)
            length = max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
            source, architecture = self._sources[ctypes.string_at(image, length)]
            is_near = architecture // 10 == self.architecture // 10
            if not is_near or (self.architecture in _JETSONS and architecture != self.architecture):
                return NO_BINARY_FOR_GPU
        else:
            text = ctypes.string_at(image)
            major, minor = map(int, _PTX_VERSION.search(text).groups())
            if (major + 4) * 1000 + minor * 10 > self.version:  # PTX 9.0 came with CUDA 13.0
                return UNSUPPORTED_PTX_VERSION
            source, _ = self._sources[_PTX_VERSION.sub(b"", text)]
        self.loaded.append("cubin" if is_cubin else "ptx")
        launchers = "".join(
            f'extern "C" int run_{name}(unsigned* s, void** v) {{ return launch({name}, s, v); }}\n'
            for name in re.findall(r"^(\w+)\($", source, re.MULTILINE)
        )
        header = Path(__file__).with_suffix(".h")
        flags = "-ffp-contract=off", "-fsanitize=alignment,bounds", "-fno-gnu-unique"
        path = self._folder / f"module{next(self._numbers)}.so"
        library = _shared_library(source + launchers, path, "-include", header, *flags)
        return self._create(handle, "module", library)

    @_serves("cuModuleGetFunction", _WORD, c_uint64, c_char_p)
    def _function(self, handle, module, name):
        self._create(handle, "function", self.objects["module", module][f"run_{name.decode()}"])

    def _bound(self, function, shape, values):
        assert min(shape) > 0 and np.prod(shape[3:]) <= 1024 and max(shape[1:3]) < 1 << 16
        run = self.objects["function", function]
        words = [c_uint64(values[number][0]) for number in range(run(None, None))]

        def launch():
            self._clock += KERNEL_MILLISECONDS
            self.grids.append(shape[:3])
            if not self.runs_kernels:
                return
            with self._running:
                pointers = (_WORD * len(words))(*map(ctypes.pointer, words))
                assert run((c_uint * 6)(*shape), pointers) == 0, "threads missed a barrier"

        return launch

    @_serves("cuLaunchKernel", c_uint64, *[c_uint] * 7, c_uint64, POINTER(_WORD), c_void_p)
    def _launch(self, function, *arguments):
        *shape, shared_bytes, stream, values, extra = arguments
        assert not shared_bytes and not extra
        self._synchronise(stream)
        self._bound(function, shape, values)()

    @_serves("cuGraphCreate", _WORD, c_uint)
    def _graph(self, handle, flags):
        self._create(handle, "graph", {})

    @_serves("cuGraphAddKernelNode", _WORD, c_uint64, _WORD, c_size_t, POINTER(_NodeParameters))
    def _kernel_node(self, handle, graph, dependencies, count, pointer):
        node = pointer[0]
        assert not node.shared_bytes and not node.extra
        launch = self._bound(node.function, list(node.shape), node.values)
        self._add_node(handle, graph, dependencies[:count], launch)

    @_serves("cuGraphAddEventRecordNode", _WORD, c_uint64, _WORD, c_size_t, c_uint64)
    def _event_node(self, handle, graph, dependencies, count, event):
        self._add_node(handle, graph, dependencies[:count], lambda: self._stamp(event))

    def _add_node(self, handle, graph, dependencies, action):
        nodes = self.objects["graph", graph]
        assert dependencies == list(nodes)[-1:], "a node must wait for the one before"
        handle[0] = next(self._numbers)
        nodes[handle[0]] = action

    @_serves("cuGraphInstantiateWithFlags", _WORD, c_uint64, c_uint64)
    def _instantiate(self, handle, graph, flags):
        self._create(handle, "executable", list(self.objects["graph", graph].values()))

    @_serves("cuGraphUpload", c_uint64, c_uint64)
    def _upload_graph(self, executable, stream):
        self._synchronise(stream)
        assert ("executable", executable) in self.objects

    @_serves("cuGraphLaunch", c_uint64, c_uint64)
    def _replay(self, executable, stream):
        self._synchronise(stream)
        for launch in self.objects["executable", executable]:
            launch()

    @_serves("cuEventCreate", _WORD, c_uint)
    def _event(self, handle, flags):
        self._create(handle, "event")

    @_serves("cuEventRecord", c_uint64, c_uint64)
    def _record(self, event, stream):
        self._synchronise(stream)
        self._stamp(event)

    def _stamp(self, event):
        assert ("event", event) in self.objects
        self.objects["event", event] = self._clock

    @_serves("cuEventElapsedTime", POINTER(c_float), c_uint64, c_uint64)
    def _elapsed(self, milliseconds, start, end):
        milliseconds[0] = self.objects["event", end] - self.objects["event", start]


def _destroys(name, kind):
    @_serves(name, c_uint64)
    def destroy(driver, handle):
        del driver.objects[kind, handle]


_destroys("cuStreamDestroy", "stream")
_destroys("cuModuleUnload", "module")
_destroys("cuGraphDestroy", "graph")
_destroys("cuGraphExecDestroy", "executable")
_destroys("cuEventDestroy", "event")
