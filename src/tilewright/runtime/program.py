"""A compiled model as plain data: what the compiler makes, and what a saved file holds."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from tilewright.errors import Error
from tilewright.locks import cached_property
from tilewright.runtime.memory import Array, allocate_all
from tilewright.runtime.state import State

MOST_ITEM_RANK = 8  # of a tensor in a sequence
MOST_BLOCKS = (2**31 - 1, 2**16 - 1, 2**16 - 1)  # along each axis of an NVIDIA GPU's grid


class UnmetRequirement(Error):
    """The sizes of a run break an assumption that the program was compiled under."""


class UnequalSizes(UnmetRequirement):
    """Sizes that share a name differ."""


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. A size that is known only at run time is given by its name."""

    name: str
    shape: tuple[int | str, ...]
    dtype: str
    is_sequence: bool = field(default=False, repr=False)  # of tensors like that, as a list
    is_optional: bool = field(default=False, repr=False)  # so it may be None

    @property
    def is_plain(self) -> bool:
        return not (self.is_sequence or self.is_optional)

    @property
    def parts(self) -> tuple[TensorInfo, ...]:
        """The tensors that stand for it in generated code. `structures` says what they hold."""
        if self.is_plain:
            return (self,)
        name = self.name
        flag = [TensorInfo(f"{name} is present", (), "bool")] if self.is_optional else []
        if not self.is_sequence:
            return *flag, TensorInfo(name, self.with_own_sizes().shape, self.dtype)
        return (
            *flag,
            TensorInfo(f"the elements of {name}", (f"elements of {name}",), self.dtype),
            TensorInfo(f"the shapes of {name}", (f"length of {name}", 1 + MOST_ITEM_RANK), "int64"),
        )

    def with_own_sizes(self) -> TensorInfo:
        """Its open sizes under names that no other size has."""
        sizes = enumerate(self.shape)
        return replace(
            self, shape=tuple(s if isinstance(s, int) else f"{self.name}[{a}]" for a, s in sizes)
        )

    @property
    def is_known(self) -> bool:
        return str not in map(type, self.shape)

    def __str__(self) -> str:
        kind = "optional " * self.is_optional + "sequence of " * self.is_sequence
        return f"{self.name}: {kind}{self.dtype}[{', '.join(map(str, self.shape))}]"


def input_parts(inputs: Iterable[TensorInfo], unshared: Collection[str]) -> list[TensorInfo]:
    named = (info.with_own_sizes() if info.name in unshared else info for info in inputs)
    return [part for info in named for part in info.parts]


def shown(infos: Iterable[TensorInfo], state: State | None) -> tuple[TensorInfo, ...]:
    """The inputs, or the outputs, that a stream does not keep to itself."""
    return tuple(info for info in infos if not (state and info.name in state.hidden))


# What a program that draws random numbers takes after its inputs: fresh random bits, and the number
# of the run.
DRAWS = TensorInfo("the state of the random operators", (2,), "uint64")


@dataclass(frozen=True)
class Step:
    """One call of a kernel."""

    symbol: str
    template: str
    operators: tuple[str, ...]
    nodes: tuple[str, ...]  # for each operator, the name of its node in the user's model
    shape: tuple[int | str, ...]
    place: str = "cpu"  # or the name of another back end
    messages: tuple[str, ...] = ()  # of the checks in hand-written loops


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
    siblings: tuple[Program, ...] = ()
    unloaded_siblings: tuple[Platform, ...] = ()
    draws: bool = False
    unshared: tuple[str, ...] = ()  # the inputs whose open sizes are their own, despite their names
    # For the runs that break a requirement: a program that makes no guesses about sizes.
    fallback: Program | None = None
    # For the runs that override a default: a program that has those as inputs, and their values.
    overriding: Program | None = None
    defaults: Mapping[str, Array] = field(default_factory=dict)
    state: State | None = None
    callbacks: tuple[str, ...] = ()  # the registered Python functions that it calls

    @cached_property
    def operands(self) -> tuple[TensorInfo, ...]:
        """The tensors that the entry point reads."""
        return *input_parts(self.inputs, self.unshared), *[DRAWS] * self.draws

    @cached_property
    def results(self) -> tuple[TensorInfo, ...]:
        """The tensors that the entry point writes."""
        return tuple(part for info in self.outputs for part in info.parts)

    @property
    def versions(self) -> list[Program]:
        """This program, and those that stand in for it."""
        others = filter(None, (self.fallback, self.overriding))
        return [self, *(version for other in others for version in other.versions)]

    @property
    def byte_count(self) -> int:
        """Of the code and the weights of all versions."""
        parts = {
            id(p): p for version in self.versions for p in (*version.objects, *version.weights)
        }
        return sum(map(len, parts.values()))

    @property
    def kind(self) -> str:
        """Of the devices that it runs on."""
        return self.device.gpu.kind if self.device else "cpu"

    @property
    def uses_tensor_cores(self) -> bool:
        """Then its float32 results are only as exact as float16."""
        return any(step.template.startswith("TensorCores") for step in self.steps)

    def check_can_leave_process(self, purpose: str) -> None:
        if names := [name for version in self.versions for name in version.callbacks]:
            raise Error(
                f"The code calls the Python function {names[0]!r}, so it cannot be {purpose}. "
                "Write that function as a hybrid script, in C or as LLVM text."
            )

    def resident(self) -> Program:
        """With its weights in one block of huge pages, as after compiling or loading."""
        weights = {id(weight): weight for version in self.versions for weight in version.weights}
        blocks = allocate_all(list(map(len, weights.values())), "The model's weights")
        for block, weight in zip(blocks, weights.values(), strict=True):
            block[...] = weight
        return self._with_moved(dict(zip(weights, blocks, strict=True)))

    def _with_moved(self, places: Mapping[int, Array]) -> Program:
        return replace(
            self,
            weights=tuple(places[id(weight)] for weight in self.weights),
            fallback=self.fallback and self.fallback._with_moved(places),
            overriding=self.overriding and self.overriding._with_moved(places),
        )
