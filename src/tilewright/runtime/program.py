"""A compiled model as plain data: what the compiler makes, and what a saved file holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilewright.runtime.memory import Array, allocate_all


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. A size that is known only at run time is given by its name."""

    name: str
    shape: tuple[int | str, ...]
    dtype: str

    @property
    def is_known(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Step:
    """One call of a kernel."""

    symbol: str
    template: str
    operators: tuple[str, ...]
    nodes: tuple[str, ...]  # for each operator, the name of its node in the user's model
    shape: tuple[int | str, ...]
    place: str = "cpu"  # or the kind of GPU


@dataclass(frozen=True)
class Gpu:
    """What a device has, or what code for one was compiled to count on."""

    kind: str  # "cuda" or "opencl"
    architecture: int  # as in sm_NN; 0 for OpenCL
    most_threads: int  # in a block
    shared_bytes: int  # for a block
    units: int  # that run blocks side by side
    subgroup_size: int  # threads that can read each other's registers, or 0
    has_float64: bool


@dataclass(frozen=True)
class DeviceKernel:
    name: str
    module: int
    block: tuple[int, ...]
    shared_bytes: int
    size_count: int
    may_fail: bool


@dataclass(frozen=True, eq=False)
class DeviceCode:
    gpu: Gpu
    modules: tuple[Mapping[str, bytes], ...]  # each by form: "cubin" and "ptx", or "cl"
    kernels: tuple[DeviceKernel, ...]
    filled_inputs: tuple[int, ...] = ()  # the inputs that a lone kernel writes


@dataclass(frozen=True)
class Platform:
    """What object code needs of the machine that runs it."""

    target: str
    triple: str
    features: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Program:
    platform: Platform
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    sizes: tuple[str, ...]  # in the order in which the entry points take them
    requirements: tuple[str, ...]  # what to say when sizes break each one
    steps: tuple[Step, ...]
    arena_bytes: int | None  # None if it depends on the sizes
    heap_slots: int
    objects: tuple[bytes, ...]
    weights: tuple[Array, ...]  # as bytes
    device: DeviceCode | None = None
    # A portable model for its other instruction sets. Loading leaves those in the file.
    siblings: tuple["Program", ...] = ()
    unloaded_siblings: tuple[Platform, ...] = ()

    @property
    def kind(self) -> str:
        """Of the devices that it runs on."""
        return self.device.gpu.kind if self.device else "cpu"

    def resident(self) -> "Program":
        """With its weights in one block of huge pages, as after compiling or loading."""
        blocks = allocate_all(list(map(len, self.weights)), "The model's weights")
        for block, weight in zip(blocks, self.weights, strict=True):
            block[...] = weight
        return replace(self, weights=tuple(blocks))
