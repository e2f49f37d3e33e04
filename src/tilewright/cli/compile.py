"""`tilewright compile`."""

from pathlib import Path
from typing import Annotated

import typer

from tilewright import console
from tilewright.cli import options
from tilewright.compiler.options import CODE_LEVELS
from tilewright.errors import Error
from tilewright.files import replacing
from tilewright.runtime.archive import is_archive, write_program
from tilewright.runtime.memory import format_bytes


def compile(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The file to write.")],
    target: options.Target = None,
    input_shapes: options.InputShapes = None,
    opt_level: options.OptLevel = None,
    precision: options.Precision = None,
    device: options.Device = None,
    records: options.Records = None,
    threads: options.TunedThreads = None,
    portable: Annotated[
        bool, typer.Option("--portable", help="On x86, carry code for both AVX-512 and AVX2.")
    ] = False,
    dump_code: Annotated[
        str,
        typer.Option(
            "--dump-code",
            help=f"Some of {','.join(CODE_LEVELS)}. Each is written to <output>.<level>.",
        ),
    ] = "",
) -> None:
    """Compile a model, and save it as one file."""
    dumps: dict[str, list[str]] = {
        level: [] for level in dump_code.lower().replace(",", " ").split()
    }
    if unknown := sorted(dumps.keys() - CODE_LEVELS):
        raise Error(f"--dump-code has no {unknown[0]!r}. Choose from {', '.join(CODE_LEVELS)}.")
    if is_archive(model) and model.suffix == ".tw":
        raise Error(f"{model} is compiled already. Give the ONNX file.")
    for source, title in ((model, "model"), (records, "records")):
        if source and source.exists() and output.exists() and output.samefile(source):
            raise Error(f"Writing to {output} would destroy the {title}. Choose another output.")
    shapes = options.parse_shapes(input_shapes)
    flags = options.Flags(
        target, opt_level, precision, device, threads, records, is_portable=portable
    )
    program = flags.compiled(model, shapes, dumps).program
    write_program(program, output)
    size = format_bytes(output.stat().st_size)
    console.say(f"Wrote {output}: {len(program.steps)} kernel calls, {size}.")
    for level, texts in dumps.items():
        with replacing(f"{output}.{level}") as file:
            file.write("".join(f"{text}\n\n" for text in texts).encode())
        console.say(f"Wrote {output}.{level}.")
