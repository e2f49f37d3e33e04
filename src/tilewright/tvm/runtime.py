"""`tvm.runtime`: loading libraries and parameters."""

from collections.abc import Mapping
from typing import Any

from tilewright.errors import Error
from tilewright.files import PathLike, replacing, titled
from tilewright.frontends.relay.params import decode_params, encode_params, read_params
from tilewright.runtime.archive import read_noted_program
from tilewright.tvm import nd as ndarray
from tilewright.tvm.kernels import KernelModule
from tilewright.tvm.libraries import CodeModule, FactoryModule
from tilewright.tvm.nd import Device, NDArray, cpu, cuda, device, gpu, opencl
from tilewright.tvm.placement import loaded

__all__ = [
    "Device", "NDArray", "convert", "cpu", "cuda", "device", "enabled", "gpu", "load_module",
    "load_param_dict", "load_param_dict_from_file", "ndarray", "opencl", "save_param_dict",
    "save_param_dict_to_file",
]  # fmt: skip


def load_module(path: PathLike, fmt: str = "") -> Any:
    """The file holds native code, so load only files that you trust."""
    program, notes = read_noted_program(path)
    match {"kind": "model", "name": "default", "bound": {}} | notes:
        case {"kind": "model", "name": str(name), "bound": dict(bound)}:
            return FactoryModule(
                loaded(program), name, bound, program.kind, {}, titled("model", path)
            )
        case {"kind": "code", "weight_bytes": list(sizes), "bound": dict(bound)}:
            taken, count = notes.get("fallback_weights", ()), notes.get("weight_count")
            return CodeModule(program, sizes, bound, taken, count)
        case {"kind": "kernel", "name": str(name), "is_input": list(is_input)}:
            return KernelModule(program, name, is_input)
    raise Error(f"{path} holds a kind of library that this Tilewright lacks. Upgrade Tilewright.")


def save_param_dict(params: Mapping[str, Any]) -> bytearray:
    return bytearray(encode_params(params))


def load_param_dict(param_bytes: bytes | bytearray) -> dict[str, NDArray]:
    return {name: ndarray.array(array) for name, array in decoded(param_bytes).items()}


def decoded(content: Any) -> dict[str, Any]:
    if not isinstance(content, bytes | bytearray | memoryview):
        raise Error(f"Expected the bytes of a .params file, not a {type(content).__name__}.")
    return decode_params(content, "The .params data")


def save_param_dict_to_file(params: Mapping[str, Any], path: PathLike) -> None:
    with replacing(path) as file:
        file.write(encode_params(params))


def load_param_dict_from_file(path: PathLike) -> dict[str, NDArray]:
    return {name: ndarray.array(array) for name, array in read_params(path).items()}


def convert(value: Any) -> Any:
    """Formulas take Python's numbers and lists as they are."""
    return value


def enabled(target: Any) -> bool:
    """Whether code can be built for it. A device's `exist` says whether that can run here."""
    try:
        return bool(device(target))
    except Error:
        return target == "rpc"
