"""From a model to a folder with a library, its header, its weights and an example."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tilewright.backends.llvm.objects import object_code
from tilewright.compiler.driver import compile_variants
from tilewright.compiler.options import Options
from tilewright.errors import Error
from tilewright.exporter import sources
from tilewright.exporter.sources import Variant
from tilewright.exporter.toolchain import Toolchain
from tilewright.exporter.weights import WeightsFile
from tilewright.files import PathLike, check_outputs, make_folder, real_path, replacing, titled
from tilewright.frontends.model import Model
from tilewright.frontends.signature import with_defaults_open
from tilewright.records.reading import read_any_records
from tilewright.runtime import pool
from tilewright.runtime.program import TensorInfo, shown
from tilewright.target import Machine

_MOST_NAME_LENGTH = 64


def checked_name(name: str | None, source: Any) -> str:
    """By default, what C can spell of the model's file name."""
    if name is None:
        stem = Path(source).stem if isinstance(source, str | os.PathLike) else ""
        return "_".join(re.findall("[A-Za-z0-9]+", stem))[:_MOST_NAME_LENGTH] or "model"
    if not (
        isinstance(name, str) and re.fullmatch(rf"\w{{1,{_MOST_NAME_LENGTH}}}", name, re.ASCII)
    ):
        raise Error(
            f"The name {name!r} becomes part of C identifiers. Use up to {_MOST_NAME_LENGTH} ASCII "
            "letters, digits and underscores."
        )
    return name


def export_model(
    read: Callable[[], Model],
    folder: PathLike,
    name: str,
    machines: list[Machine],
    options: Options,
    *,
    records: PathLike | None,
    is_static: bool,
) -> list[Path]:
    """`machines` are those to carry code for, best first. Gives the files that it wrote."""
    toolchain = Toolchain(machines[0].triple, name, is_static)
    options.progress("Reading the model", 0, None)
    # The C interface has no optional inputs, so defaults are constants.
    model = with_defaults_open(read(), ())
    header_file, example_file, weights_file = f"{name}.h", "example.c", f"{name}.weights"
    libraries = dict.fromkeys([toolchain.library, toolchain.linked_file])
    file_names = [*libraries, header_file, example_file, weights_file]
    if os.path.exists(real_path(folder)):  # a new one is made only once there is something to write
        outputs = map(make_folder(folder).joinpath, file_names)
        check_outputs(outputs, {**model.sources, **titled("records", records)})
    _refuse_structures(model.graph.inputs + model.graph.outputs)
    # Two models, and the variants of one, may have kernels of the same structure.
    tuned = read_any_records(records)
    variants = [
        Variant(own.machine.vector_unit, own.symbol_prefix, program)
        for own, program in compile_variants(model, options, machines, tuned, f"tw_{name}_")
    ]
    variants[0].program.check_can_leave_process("exported")
    _refuse_structures(variants[0].program.outputs)  # which the model may not have declared
    if not shown(variants[0].program.outputs, model.state):
        raise Error("All the model's outputs are state. Export it with one that is not.")
    options.progress("Linking, which is slow the first time for each system", 0, None)
    program, weights = variants[0].program, WeightsFile([v.weights for v in variants])
    header = sources.header(name, program)
    files = _linked(
        toolchain, header, sources.tables(name, variants, weights), variants, machines[-1]
    )
    files[header_file] = header.encode()
    files[example_file] = sources.example(name, program, toolchain.example_command).encode()

    destination = make_folder(folder)
    with replacing(destination / weights_file) as file:
        weights.write(file)
    for file_name, content in files.items():
        with replacing(destination / file_name) as file:
            file.write(content)
    return [destination / file_name for file_name in file_names]


def _refuse_structures(infos: Sequence[TensorInfo]) -> None:
    if listed := "; ".join(str(info) for info in infos if not info.is_plain):
        raise Error(
            f"A C library takes and gives only tensors, but the model has {listed}. Bind such an "
            "input with params=, and stack such an output in the model. Or use Module.save."
        )


def _linked(
    toolchain: Toolchain, header: str, tables: str, variants: list[Variant], least: Machine
) -> dict[str, bytes]:
    """The library's files, by name."""
    threads = object_code(pool.source(least.triple, f"tw_{toolchain.name}_pool_"), least)
    programs = (program for variant in variants for program in variant.versions.values())
    objects = [threads, *(code for program in programs for code in program.objects)]
    texts = {
        file: sources.packaged(file) for file in ("runtime.c", "store.h", "streams.h", "system.h")
    }
    try:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as scratch:
            for file, text in (texts | {"interface.h": header, "tables.h": tables}).items():
                Path(scratch, file).write_text(text, encoding="ascii")
            toolchain.build(Path(scratch), objects)
            results = (toolchain.library, toolchain.linked_file)
            return {file: Path(scratch, file).read_bytes() for file in results}
    except OSError as error:
        raise Error(f"Cannot link in {tempfile.gettempdir()}: {error.strerror or error}.") from None
