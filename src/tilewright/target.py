"""Targets: the machine to generate code for, written as a TVM target string."""

import re
from copy import copy
from dataclasses import replace

from tilewright import dtypes
from tilewright.errors import Error, did_you_mean
from tilewright.hardware.amx import AMX_EXTENSIONS, AMX_PRODUCTS, lost_with, nameable_extensions
from tilewright.hardware.instructions import DP4A, DotProduct, dot_products_of, extensions_for
from tilewright.hardware.processors import (
    CUDA_UNITS,
    PROCESSORS,
    VECTOR_UNITS,
    WITH_SPARE_ADDERS,
    Processor,
    VectorUnit,
)
from tilewright.hardware.topology import topology
from tilewright.plugins import BUILT_IN, backend_named
from tilewright.runtime import host
from tilewright.runtime.devices.interface import Choice
from tilewright.runtime.devices.opening import check_choice, open_device
from tilewright.runtime.program import Gpu

_CODE_OPTIONS = ("mcpu", "mtriple", "mattr")
# These only label a target, so they cannot change a result.
_LABEL_OPTIONS = ("keys", "device", "model", "tag", "num-cores")
_THREAD_LIMITS = ("max_num_threads", "max_threads_per_block")
_SHARED_LIMIT = "max_shared_memory_per_block"
_GPU_OPTIONS = (*_THREAD_LIMITS, _SHARED_LIMIT, "thread_warp_size")
_GPUS = {"cuda": ("arch", *_GPU_OPTIONS), "opencl": _GPU_OPTIONS}  # with their own options
# What is compiled for where -device=intel_graphics finds no OpenCL: a small GPU of that maker.
_INTEL_GRAPHICS = Gpu("opencl", 0, 256, 64 << 10, 24, 16, has_float64=False)
_OPTION = re.compile(r"\s+--?([\w-]+)(?:\s*=\s*(\S+)|\s+([^-\s]\S*))?")
_TRIPLE = re.compile(r"(x86_64|amd64|aarch64|arm64)(-[\w.]+)+")
_SYSTEMS = ("linux", "windows", "darwin", "macos")


class Target:
    """A machine to compile for.

    `Target("llvm")` is this CPU. `-mcpu` names another, `-mattr` adds or removes instruction
    sets, and `-mtriple` gives the architecture and the operating system. "cuda" and "opencl" are
    GPUs, and any other name is an installed back end's. Those options then describe the host.
    """

    def __init__(self, description: "str | Target" = "llvm") -> None:
        if not isinstance(description, str | Target):
            raise Error(f"A target is a string such as 'llvm', not {type(description).__name__}.")
        self._kind, self._options = _parse(str(description))
        self._triple = _checked_triple(self._options.get("mtriple", host.triple()))
        architecture = host.architecture(self._triple)
        self._cpu, processor = _processor(self._options, architecture, self._kind)
        self._processor = _with_attributes(processor, self._options.get("mattr", ""))
        if "arch" in self._options:
            _checked_architecture(self._options["arch"], "-arch=")

    def __str__(self) -> str:
        options = (f" -{key}={value}" for key, value in sorted(self._options.items()))
        return self._kind + "".join(options)

    def __repr__(self) -> str:
        return f"Target({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


class Machine:
    """The hardware facts behind a target. They stay off `Target`, whose members are public."""

    def __init__(self, target: str | Target, device: Choice = None) -> None:
        self.target = Target(target)
        self.kind = self.target._kind  # the name of its back end
        check_choice(device, is_for_gpu=self.kind in _GPUS)
        self.device = device
        self.gpu_name = ""  # known only if the GPU is at hand
        self.gpu = self._find_gpu() if self.kind in _GPUS else None
        self.triple = self.target._triple
        self.cpu = self.target._cpu
        self.vector_unit = self.target._processor.vector_unit
        self.extensions = self.target._processor.extensions & nameable_extensions(self.vector_unit)
        self.is_portable = False  # whether the extensions may turn out to be missing
        self.level1_bytes = self.target._processor.level1_bytes
        self.level2_bytes = self.target._processor.level2_bytes

    def __repr__(self) -> str:
        return f"{self.cpu} with {self.vector_unit.name}, {self.triple}"

    @property
    def identity(self) -> str:
        """All that the code for it depends on."""
        instructions = self.cpu, self.vector_unit.name, sorted(self.extensions), self.is_portable
        caches = self.level1_bytes, self.level2_bytes
        where = self.target, self.triple, self.can_pair_products
        return ascii((where, instructions, caches, self.gpu))

    def lanes(self, dtype: str) -> int:
        return self.vector_unit.vector_bytes // dtypes.byte_width(dtype)

    @property
    def dot_products(self) -> tuple[DotProduct, ...]:
        """Best first."""
        if self.gpu:
            return (DP4A,) if self.gpu.kind == "cuda" else ()
        return dot_products_of(self.vector_unit, self.extensions)

    def dot_product(
        self, left: str, right: str, bound: int | None = None, reach: int | None = None
    ) -> DotProduct | None:
        """The best for factors of these types. `bound` may limit the right one's magnitude, and
        `reach` that of a whole sum."""
        fitting = (p for p in self.dot_products if (p.left, p.right) == (left, right))
        return next((product for product in fitting if product.is_exact_for(bound, reach)), None)

    @property
    def amx_products(self) -> tuple[DotProduct, ...]:
        if self.kind != "llvm":
            return ()
        return dot_products_of(self.vector_unit, self.extensions, AMX_PRODUCTS)

    def amx_product(self, left: str, right: str) -> DotProduct | None:
        return next((p for p in self.amx_products if (p.left, p.right) == (left, right)), None)

    @property
    def has_bfloat16(self) -> bool:
        factors = "bfloat16", "bfloat16"
        return bool(self.dot_product(*factors) or self.amx_product(*factors))

    @property
    def can_pair_products(self) -> bool:
        """Not in portable code, since they are slower than plain ones on other CPUs."""
        has_adders = self.cpu in WITH_SPARE_ADDERS and "fma" in self.vector_unit.features
        # They are written in assembly, which llvmlite can parse only for its own architecture.
        is_native = host.architecture(host.triple()) == self.vector_unit.architecture
        return has_adders and is_native and not self.is_portable

    def with_extensions(self, extensions: frozenset[str]) -> "Machine":
        machine = copy(self)
        machine.extensions = extensions
        return machine

    @property
    def host(self) -> "Machine":
        """The same machine without its GPU or its accelerator."""
        machine = copy(self)
        machine.kind = "llvm"
        machine.gpu = machine.device = None
        return machine

    def _find_gpu(self) -> Gpu:
        kind, options = self.target._kind, self.target._options
        is_intel = kind == "opencl" and options.get("device") == "intel_graphics"
        if "arch" in options:
            number = _checked_architecture(options["arch"], "-arch=")
            gpu = Gpu(kind, number, 1024, 48 << 10, CUDA_UNITS[number], 32, has_float64=True)
        else:
            try:
                device = open_device(kind, self.device, is_intel)
                gpu, self.device, self.gpu_name = device.gpu, device.number, device.name
            except Error:
                if not is_intel or self.device is not None:
                    raise
                gpu = _INTEL_GRAPHICS  # running the model will name what is missing
        if kind == "cuda":
            # The driver translates the PTX of the newest that NVRTC knows for any later one.
            known = max((n for n in CUDA_UNITS if n <= gpu.architecture), default=gpu.architecture)
            gpu = replace(gpu, architecture=_checked_architecture(f"sm_{known}", "GPU of type "))
        threads = [int(options[key]) for key in _THREAD_LIMITS if key in options]
        return replace(
            gpu,
            most_threads=max(1, min([gpu.most_threads, *threads])),
            shared_bytes=min(gpu.shared_bytes, int(options.get(_SHARED_LIMIT, gpu.shared_bytes))),
            subgroup_size=gpu.subgroup_size if is_intel or kind == "cuda" else 0,
        )


def portable_machines(machine: Machine) -> list[Machine]:
    """What a portable model carries code for, best first: on x86, both AVX-512 and AVX2."""
    target = machine.target
    if _names_instructions(target):
        raise Error("A portable model chooses its own instructions. Drop -mcpu and -mattr.")
    if machine.gpu:
        return [machine]  # whose host's code needs only the baseline
    names = ("x86-64-v4", "x86-64-v3") if machine.vector_unit.architecture == "x86_64" else ()
    levels = []
    for level in [Machine(f"{target} -mcpu={name}") for name in names] or [machine]:
        # This CPU stands for its own level, so that its cache sizes and its tuning records count.
        level = machine if level.vector_unit == machine.vector_unit else level
        levels.append(level.with_extensions(extensions_for(level.vector_unit)))
        levels[-1].is_portable = True
    return levels


def exported_machines(target: str | Target | None) -> list[Machine]:
    """An export is portable unless its target is this CPU, or names the instructions."""
    named = Target("llvm" if target is None else target)
    if named._kind != "llvm":
        raise Error(f"Only code for CPUs can be exported. For {named._kind}, use a saved model.")
    is_open = target is None or ("mtriple" in named._options and not _names_instructions(named))
    return portable_machines(Machine(named)) if is_open else [Machine(named)]


def _names_instructions(target: Target) -> bool:
    return not target._options.keys().isdisjoint({"mcpu", "mattr"})


def _checked_architecture(name: str, title: str) -> int:
    for number in CUDA_UNITS:
        if name == f"sm_{number}":
            return number
    raise Error(
        f"Unsupported {title}{name}. NVRTC compiles for sm_{', sm_'.join(map(str, CUDA_UNITS))}. "
        "For an older GPU, use the target 'opencl'."
    )


def _parse(description: str) -> tuple[str, dict[str, str]]:
    kind, *_ = description.lower().split() or [""]
    backend = None if kind in BUILT_IN else backend_named(kind)
    rest = description.strip()[len(kind) :]
    if stray := _OPTION.sub("", rest).strip():
        raise Error(f"Cannot read {stray!r} in the target. Options look like -mcpu=haswell.")
    options: dict[str, str] = {}
    known = (*_GPUS.get(kind, ()), *_CODE_OPTIONS, *_LABEL_OPTIONS)
    for key, joined, separate in _OPTION.findall(rest.lower()):
        if key not in known:
            raise Error(f"Unknown target option -{key}. The options are -{', -'.join(known)}.")
        if key in options:
            raise Error(f"The target gives -{key} twice. Keep one.")
        if not (joined or separate):
            raise Error(f"The target option -{key} needs a value, as in -{key}=VALUE.")
        options[key] = joined or separate
        if key in _GPU_OPTIONS and not re.fullmatch("[0-9]{1,9}", options[key]):
            raise Error(f"The target option -{key} needs a whole number, not {options[key]!r}.")
    if backend:
        backend.check_target(options)
    return kind, options


def _checked_triple(triple: str) -> str:
    if not _TRIPLE.fullmatch(triple) or not any(system in triple for system in _SYSTEMS):
        raise Error(
            f"Unsupported -mtriple={triple}. Code is generated for x86_64 and aarch64, on Linux, "
            "Windows and macOS; an example is aarch64-linux-gnu."
        )
    # LLVM reads a triple by position, and would write Linux's object files for a short one.
    spelled = {"windows": "pc-windows-msvc", "macos": "apple-macosx11.0"}.get(host.system(triple))
    return f"{host.architecture(triple)}-{spelled}" if spelled else triple


def _processor(options: dict[str, str], architecture: str, kind: str) -> tuple[str, Processor]:
    baseline = "x86-64" if architecture == "x86_64" else "generic"
    # A GPU's host does little, and a saved model should not be tied to it.
    name = options.get("mcpu", baseline if "mtriple" in options or kind in _GPUS else "native")
    if name == "generic":
        name = baseline
    if name == "native" and architecture == host.architecture(host.triple()):
        # A virtual machine may hide instructions, so the features count and the name does not.
        unit = _best_unit(architecture, host.features())
        name = host.cpu_name() if host.cpu_name() in PROCESSORS else baseline
        processor = topology().with_caches(PROCESSORS[name])
        extensions = host.features() - AMX_EXTENSIONS
        return name, replace(processor, vector_unit=unit, extensions=extensions)
    choices = [k for k, v in PROCESSORS.items() if v.vector_unit.architecture == architecture]
    if name in choices:
        return name, PROCESSORS[name]
    if name in PROCESSORS:
        other = PROCESSORS[name].vector_unit.architecture
        raise Error(f"-mcpu={name} is an {other} CPU. Add -mtriple={other}-linux-gnu.")
    advice = did_you_mean(name, choices) or f" Choose one of {', '.join(choices)}."
    raise Error(f"Unknown -mcpu={name} for {architecture}.{advice}")


def _best_unit(architecture: str, features: frozenset[str]) -> VectorUnit:
    units = (unit for unit in VECTOR_UNITS if unit.architecture == architecture)
    return next(unit for unit in units if unit.features <= features)


def _with_attributes(processor: Processor, attributes: str) -> Processor:
    """Apply -mattr. Adding a feature brings in the least vector unit that has it."""
    architecture = processor.vector_unit.architecture
    units = [unit for unit in VECTOR_UNITS if unit.architecture == architecture]
    baseline = {"neon"} if architecture == "aarch64" else {"sse", "sse2"}
    features = processor.vector_unit.features | processor.extensions
    for attribute in filter(None, attributes.split(",")):
        sign, name = attribute[0], attribute[1:]
        having = [unit for unit in units if name in unit.features | nameable_extensions(unit)]
        if sign == "+" and name in baseline:
            continue
        if sign not in "+-" or not having:
            known = ", ".join(
                sorted(baseline.union(units[0].features, *map(nameable_extensions, units)))
            )
            raise Error(f"Cannot apply -mattr={attribute}. Write + or - and one of {known}.")
        if sign == "+":
            features |= having[-1].features | {name}
        else:
            features -= lost_with(name)
    unit = _best_unit(architecture, features)
    return replace(processor, vector_unit=unit, extensions=features & nameable_extensions(unit))
