"""`tvm.contrib.clang`, on the compiler of the `export` extra."""

import os
from collections.abc import Sequence

from tilewright.backends.c import zig
from tilewright.errors import Error
from tilewright.files import PathLike, reading, replacing
from tilewright.target import Machine

__all__ = ["create_llvm"]


def create_llvm(
    inputs: str | Sequence[str],
    output: PathLike | None = None,
    options: Sequence[str] | None = None,
    cc: str | None = None,
) -> str:
    """The LLVM text, for this CPU, of one C source or the path of one."""
    sources = [inputs] if isinstance(inputs, str) else list(inputs)
    if len(sources) != 1:
        raise Error("create_llvm takes one source. Import each with a pragma of its own.")
    if os.path.isfile(source := sources[0]):
        with reading(source) as file:
            source = file.read().decode("utf-8-sig", "replace")
    machine = Machine("llvm")
    features = machine.vector_unit.features | machine.extensions
    text = zig.llvm_text(source, machine.triple, features, tuple(options or ()))
    if output is not None:
        with replacing(output) as file:
            file.write(text.encode())
    return text
