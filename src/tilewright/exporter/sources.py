"""The C text of an export. A name from the user's model enters it only through `literal`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import islice
from string import Template

import numpy as np

from tilewright import dtypes
from tilewright.compiler.deferred import FALLBACK_PREFIX
from tilewright.exporter.weights import MAGIC, StoredWeight, WeightsFile
from tilewright.graph.ir import SIZE_LIMIT
from tilewright.hardware.amx import AMX_EXTENSIONS
from tilewright.hardware.processors import VectorUnit
from tilewright.runtime import abi
from tilewright.runtime.filling import sample_shapes
from tilewright.runtime.memory import Array
from tilewright.runtime.program import Program, TensorInfo, input_parts, shown
from tilewright.runtime.state import Cache, Carried, State
from tilewright.runtime.store import SPARE_ROWS

# Where CPUID reports each feature: in leaf 1's ECX, and in leaf 7's EBX.
_LEAF_1 = {
    "sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "popcnt": 23, "avx": 28,
    "f16c": 29,
}  # fmt: skip
_LEAF_7 = {
    "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512bw": 30, "avx512vl": 31,
}  # fmt: skip
# As system.h numbers them.
_EXTENSIONS = {
    "avx512vnni": 0, "avxvnni": 1, "avx512bf16": 2, "dotprod": 3, "bf16": 4, "amx-tile": 5,
    "amx-int8": 6, "amx-bf16": 7,
}  # fmt: skip
# The bits of XCR0 with which the system promises to save vector registers of each width.
_SAVED_REGISTERS = {16: 0, 32: 0x06, 64: 0xE6}
_SAVED_TILES = 0x60000  # and AMX's configuration and tiles


@dataclass(frozen=True, eq=False)
class Variant:
    """The model as compiled for one instruction set."""

    unit: VectorUnit
    prefix: str  # of its symbols
    program: Program

    @property
    def versions(self) -> dict[str, Program]:
        """By the prefixes of their symbols."""
        both = {self.prefix: self.program, self.prefix + FALLBACK_PREFIX: self.program.fallback}
        return {prefix: program for prefix, program in both.items() if program}

    @property
    def weights(self) -> list[Array]:
        return [weight for program in self.versions.values() for weight in program.weights]


def packaged(file: str) -> str:
    return resources.files(__package__).joinpath(file).read_text(encoding="utf-8")


def literal(text: str | bytes) -> str:
    """Safe in a comment too, since neither a star nor a trigraph survives."""
    content = text.encode(errors="replace") if isinstance(text, str) else text
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?*' else f"\\{b:03o}" for b in content)
    return f'"{"".join(plain)}"'


def header(name: str, program: Program) -> str:
    def line(role: str, info: TensorInfo) -> str:
        shape = ", ".join(literal(s) if isinstance(s, str) else str(s) for s in info.shape)
        return f" * {role} {literal(info.name)}: {info.dtype}[{shape}]"

    state = program.state
    optional = state.supplied if state else ()
    lines = [
        line("optional input" if info.name in optional else "input", info)
        for info in shown(program.inputs, state)
    ]
    lines += [line("output", info) for info in shown(program.outputs, state)]
    streams = Template(packaged("stream_interface.h")).substitute(name=name) if state else ""
    fields = {"name": name, "signature": "\n".join(lines), "streams": streams}
    return Template(packaged("interface.h")).substitute(fields)


def example(name: str, program: Program, command: str) -> str:
    inputs = shown(program.inputs, program.state)
    supplied = program.state.supplied if program.state else ()
    omitted = (number for number, info in enumerate(inputs) if info.name in supplied)
    return Template(packaged("example.c")).substitute(
        name=name,
        command=command,
        omissions="".join(
            f"    inputs[{n}].shape = NULL; /* to have it supplied */\n" for n in omitted
        ),
        input_count=len(inputs),
        output_count=len(shown(program.outputs, program.state)),
        most_axes=_most_axes(inputs),
        shapes=", ".join(map(_braced, sample_shapes(inputs, {}).values())) or "{0}",
    )


def tables(name: str, variants: Sequence[Variant], weights: WeightsFile) -> str:
    """What runtime.c needs to know of the model."""
    program = variants[0].program
    versions = {prefix: own for variant in variants for prefix, own in variant.versions.items()}
    programs = versions.values()
    constants = {
        "INPUT_COUNT": len(program.inputs),
        "OUTPUT_COUNT": len(program.outputs),
        "SHOWN_INPUT_COUNT": len(shown(program.inputs, program.state)),
        "SHOWN_OUTPUT_COUNT": len(shown(program.outputs, program.state)),
        "MOST_SIZES": max(len(own.sizes) for own in programs),
        "MOST_AXES": _most_axes(info for own in programs for info in own.inputs + own.outputs),
        "MOST_WEIGHTS": max(len(own.weights) for own in programs),
        "FIRST_MESSAGE": abi.FIRST_MESSAGE,
        "MOST_STEPS": max(len(own.steps) for own in programs),
        "MOST_HEAP_SLOTS": max(own.heap_slots for own in programs),
        "VARIANT_COUNT": len(variants),
        "MAGIC_BYTES": len(MAGIC),
        "WEIGHTS_FILE_BYTES": weights.size,
        "SIZE_LIMIT": SIZE_LIMIT,
    }
    lines = [
        f"#define NAMED(word) tw_{name}_##word",
        *(f"#define {key} {value}" for key, value in constants.items()),
        *(
            f'_Static_assert(offsetof(Context, {field}) == {offset}, "as in abi.py");'
            for field, offset in abi.OFFSETS.items()
        ),
        *(f"Entry {prefix}{abi.MEASURE}, {prefix}{abi.RUN};" for prefix in versions),
        f"static const char weights_header[] = {literal(weights.header)};",
        f"static const tw_info input_infos[] = {_braced(map(_info, program.inputs))};",
        f"static const tw_info output_infos[] = {_braced(map(_info, program.outputs))};",
        f"static const Variant variants[] = {_braced(map(_variant, variants, weights.tables))};",
        *_state_tables(program),
    ]
    return "\n".join(lines) + "\n"


def _state_tables(program: Program) -> list[str]:
    state = program.state or State((), (), {})
    numbers = {info.name: number for number, info in enumerate(program.inputs)}

    def carried(tensor: Carried) -> str:
        sizes = (s if isinstance(s, int) else -1 - [*state.sources].index(s) for s in tensor.shape)
        rows = [tensor.axis, int(tensor.grows)] if isinstance(tensor, Cache) else [0, 0]
        width = dtypes.byte_width(tensor.dtype)
        return _braced([width, len(tensor.shape), _array("int64_t", sizes), *rows])

    def supply(name: str) -> str:
        one = np.ones((), dtypes.to_numpy(program.inputs[numbers[name]].dtype))
        bits = int.from_bytes(one.tobytes(), "little")
        return _braced([numbers[name], int(name in state.masks), f"{bits}u"])

    sources = [
        _braced([numbers[name], axis, int(size in state.binding_sizes)])
        for size, (name, axis) in state.sources.items()
    ]
    tables: list[tuple[str, str, Sequence[object]]] = [
        ("SWAPPED_COUNT", "Carried swapped_tensors", list(map(carried, state.swapped))),
        ("CACHE_COUNT", "Carried caches", list(map(carried, state.caches))),
        ("JOURNAL_COUNT", "size_t journaled", list(map(state.caches.index, state.journaled))),
        ("SOURCE_COUNT", "Source sources", sources),
        ("SUPPLY_COUNT", "Supply supplies", list(map(supply, state.supplied))),
    ]
    return [
        f"#define HAS_STATE {int(program.state is not None)}",
        f"#define SPARE_ROWS {SPARE_ROWS}",
        f"#define TOKENS {numbers[state.tokens] if state.tokens else 0}",
        *(f"#define {count} {len(rows)}" for count, _, rows in tables),
        *(f"static const {array}[] = {_braced(rows)};" for _, array, rows in tables),
    ]


def _info(info: TensorInfo) -> str:
    shape = _array("int64_t", (size if isinstance(size, int) else -1 for size in info.shape))
    names = _array("char *const", (literal(s) if isinstance(s, str) else 0 for s in info.shape))
    width = dtypes.byte_width(info.dtype)
    return _braced([literal(info.name), literal(info.dtype), width, len(info.shape), shape, names])


def _variant(variant: Variant, weights: Sequence[StoredWeight]) -> str:
    program, unit = variant.program, variant.unit
    features, tables = set(program.platform.features), (_LEAF_1, _LEAF_7, _EXTENSIONS)
    assert features <= set().union(*tables)
    masks = (sum(1 << bits[feature] for feature in features & bits.keys()) for bits in tables)
    # The versions share most of their weights, which are loaded once.
    distinct = {weight: number for number, weight in enumerate(dict.fromkeys(weights))}
    numbers = map(distinct.__getitem__, weights)
    versions = [
        _version(prefix, own, list(islice(numbers, len(own.weights))))
        for prefix, own in variant.versions.items()
    ]
    stored = (_braced([weight.offset, weight.size, f"{weight.checksum}u"]) for weight in distinct)
    saved = _SAVED_REGISTERS[unit.vector_bytes] | (_SAVED_TILES if features & AMX_EXTENSIONS else 0)
    return _structure(
        instructions=literal(" and ".join([unit.name, *sorted(features - unit.features)])),
        features=_braced([*masks, saved]),
        weights=_array("Weight", stored),
        versions=_array("Version", versions),
        weight_count=len(distinct),
        version_count=len(versions),
    )


def _version(prefix: str, program: Program, weights: Sequence[int]) -> str:
    nodes = (_array("char *const", map(literal, step.nodes)) for step in program.steps)
    messages = (_array("char *const", map(literal, step.messages)) for step in program.steps)
    size_numbers = (
        _array("int", (program.sizes.index(s) if isinstance(s, str) else 0 for s in info.shape))
        for info in input_parts(program.inputs, program.unshared)
    )
    return _structure(
        measure=prefix + abi.MEASURE,
        run=prefix + abi.RUN,
        weights=_array("size_t", weights),
        weight_count=len(weights),
        step_count=len(program.steps),
        size_count=len(program.sizes),
        draws=int(program.draws),
        size_numbers=_array("int *const", size_numbers),
        output_ranks=_array("size_t", (len(info.shape) for info in program.outputs)),
        requirements=_array("char *const", map(literal, program.requirements)),
        nodes=_array("char *const *const", nodes),
        messages=_array("char *const *const", messages),
    )


def _structure(**fields: object) -> str:
    return _braced(f"\n.{key} = {value}" for key, value in fields.items())


def _most_axes(infos: Iterable[TensorInfo]) -> int:
    return max([1, *(len(info.shape) for info in infos)])


def _array(element: str, values: Iterable[object]) -> str:
    return f"(const {element}[]){_braced(values)}"


def _braced(values: Iterable[object]) -> str:
    """C has no empty arrays, so one without values gets a zero."""
    return f"{{{', '.join(map(str, values)) or 0}}}"
