"""The package's entry points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tilewright.files import PathLike
from tilewright.runtime.archive import read_program
from tilewright.runtime.executable import Executable
from tilewright.runtime.module import Module
from tilewright.runtime.pool import thread_count
from tilewright.target import Machine, Target

if TYPE_CHECKING:
    import onnx
    import torch


def compile(
    model: PathLike | onnx.ModelProto | torch.nn.Module,
    *,
    example_inputs: Any = None,
    target: str | Target = "llvm",
    shapes: Mapping[str, Sequence[int]] | None = None,
    params: Mapping[str, Any] | None = None,
    opt_level: int = 3,
    precision: str | None = None,
    threads: int | None = None,
    device: int | str | None = None,
) -> Module:
    """Compile a model to native code.

    Args:
        model: The path of an ONNX file, an `onnx.ModelProto`, or a PyTorch module.
        example_inputs: What to export a PyTorch module with: a tensor, a tuple of arguments, or a
            dict of keyword arguments.
        target: A target string such as "llvm -mcpu=haswell", "cuda" or "opencl". Bare "llvm" is
            this CPU.
        shapes: Input shapes, to pin sizes that the model leaves open. -1 leaves a size open.
        params: Arrays to bind to inputs as constants.
        opt_level: From 0, one kernel for each operator, to 3, every optimisation.
        precision: "fp16" lets matrix products and convolutions use CUDA's tensor cores.
        threads: How many threads a run uses. The default is one for each CPU the process may use.
        device: Which GPU, by its number or a part of its name.
    """
    # Imported here, so that a program that only loads models never pays for the compiler.
    from tilewright.compiler.driver import compile_model
    from tilewright.compiler.options import Options

    options = Options(Machine(target, device), opt_level, thread_count(threads), precision)
    return Module(
        compile_model(model, options, example_inputs=example_inputs, shapes=shapes, params=params)
    )


def load(path: PathLike, *, threads: int | None = None, device: int | str | None = None) -> Module:
    """Load what `Module.save` wrote. The file holds native code, so load only files you trust."""
    executable = Executable(read_program(path), thread_count(threads), device)
    executable.link()
    return Module(executable)
