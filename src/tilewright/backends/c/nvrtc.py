"""CUDA C to machine code and PTX. NVRTC needs no GPU, no driver and no host compiler."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from tilewright.errors import Error, missing_extra
from tilewright.runtime.devices.interface import compile_failure, import_extra


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: bytes
    log: str  # with each kernel's registers and spills


def _call(function: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(import_extra("cuda.bindings.nvrtc", "cuda"), function)(*arguments)
    if status != 0:
        raise Error(f"NVRTC's {function} failed with {status.name}.")
    return results


@cache
def version() -> str:
    try:
        return ".".join(map(str, _call("nvrtcVersion")))
    except RuntimeError:
        raise missing_extra("The 'cuda' target", "cuda", "NVRTC's library was not found") from None


def compile_cuda(source: str, name: str, architecture: int) -> Compiled:
    # Multiplications and additions are fused only where the loop IR asks, as on a CPU.
    flags = [f"-arch=sm_{architecture}", "--fmad=false", "--ptxas-options=-v", "-w"]
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])

    def output(part: str) -> bytes:
        (size,) = _call(f"nvrtcGet{part}Size", program)
        content = bytearray(size)
        _call(f"nvrtcGet{part}", program, content)
        return bytes(content)

    def log() -> str:
        return output("ProgramLog").rstrip(b"\0").decode(errors="replace")

    try:
        _call("nvrtcCompileProgram", program, len(flags), [flag.encode() for flag in flags])
        return Compiled(output("CUBIN"), output("PTX").rstrip(b"\0"), log())
    except Error as error:
        raise compile_failure(name, source, f"{log()}\n{error}", ".cu") from None
    finally:
        _call("nvrtcDestroyProgram", program)
