"""The saved-model file: an uncompressed ZIP archive. docs/saved-models.md describes it."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, BinaryIO

from tilewright.errors import Error
from tilewright.files import PathLike, reading, replacing
from tilewright.runtime.memory import Array, allocate_all
from tilewright.runtime.program import (
    DeviceCode,
    DeviceKernel,
    Gpu,
    Platform,
    Program,
    Step,
    TensorInfo,
)

FORMAT = "tilewright model"
VERSION = 1
_MANIFEST = "manifest.json"
_ZIP_MAGIC = b"PK\x03\x04"
# Small enough to stay in cache between the read, the checksum and the copy.
_CHUNK = 1 << 18


def write_program(program: Program, path: PathLike) -> None:
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "platform": asdict(program.platform),
        "inputs": list(map(asdict, program.inputs)),
        "outputs": list(map(asdict, program.outputs)),
        "sizes": program.sizes,
        "requirements": program.requirements,
        "steps": list(map(asdict, program.steps)),
        "arena_bytes": program.arena_bytes,
        "heap_slots": program.heap_slots,
        "objects": len(program.objects),
        "weights": len(program.weights),
    }
    modules = program.device.modules if program.device else ()
    if program.device:
        manifest["device"] = {
            "gpu": asdict(program.device.gpu),
            "modules": list(map(list, modules)),
            "kernels": list(map(asdict, program.device.kernels)),
        }
    members: dict[str, Any] = {
        _MANIFEST: json.dumps(manifest, indent=1).encode(),
        **{f"objects/{number}": code for number, code in enumerate(program.objects)},
        **{f"modules/{n}.{form}": m[form] for n, m in enumerate(modules) for form in m},
        **{f"weights/{number}": weight.data for number, weight in enumerate(program.weights)},
    }
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)


def is_archive(path: PathLike) -> bool:
    with reading(path) as file:
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC


def read_program(path: PathLike) -> Program:
    if not is_archive(path):
        raise Error(
            f"{path} is not a saved Tilewright model. If it is an ONNX file, compile it first."
        )
    with reading(path) as file:
        try:
            return _read(file, path)
        except (
            zipfile.BadZipFile,
            EOFError,
            KeyError,
            OSError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:
            raise Error(
                f"{path} is cut off or damaged ({error}). Copy it again, or compile the model anew."
            ) from None


def _read(file: BinaryIO, path: PathLike) -> Program:
    with zipfile.ZipFile(file) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise Error(f"{path} is a compressed archive, not a model as Tilewright saves it.")
        manifest = json.loads(archive.read(_MANIFEST)) if _MANIFEST in archive.namelist() else {}
        if "format" not in manifest or manifest["format"] != FORMAT:
            raise Error(f"{path} is a ZIP archive, but not a saved Tilewright model.")
        if manifest["version"] > VERSION:
            raise Error(
                f"{path} has format version {manifest['version']}, but this Tilewright reads up to "
                f"version {VERSION}. Upgrade Tilewright."
            )
        return Program(
            platform=Platform(**_with_tuples(manifest["platform"])),
            inputs=tuple(TensorInfo(**_with_tuples(entry)) for entry in manifest["inputs"]),
            outputs=tuple(TensorInfo(**_with_tuples(entry)) for entry in manifest["outputs"]),
            sizes=tuple(manifest["sizes"]),
            requirements=tuple(manifest["requirements"]),
            steps=tuple(Step(**_with_tuples(entry)) for entry in manifest["steps"]),
            arena_bytes=manifest["arena_bytes"],
            heap_slots=manifest["heap_slots"],
            objects=tuple(archive.read(f"objects/{n}") for n in range(manifest["objects"])),
            weights=_read_weights(archive, manifest["weights"]),
            device=_read_device(archive, manifest["device"]) if "device" in manifest else None,
        )


def _read_device(archive: zipfile.ZipFile, entry: Mapping[str, Any]) -> DeviceCode:
    modules = tuple(
        {form: archive.read(f"modules/{number}.{form}") for form in forms}
        for number, forms in enumerate(entry["modules"])
    )
    kernels = tuple(DeviceKernel(**_with_tuples(kernel)) for kernel in entry["kernels"])
    return DeviceCode(Gpu(**entry["gpu"]), modules, kernels)


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(fields[key]) if isinstance(fields[key], list) else fields[key] for key in fields
    }


def _read_weights(archive: zipfile.ZipFile, count: int) -> tuple[Array, ...]:
    members = [archive.getinfo(f"weights/{number}") for number in range(count)]
    weights = allocate_all([member.file_size for member in members], "The model's weights")
    for member, weight in zip(members, weights, strict=True):
        with archive.open(member) as source:
            # At least one read, since only a read compares the checksum.
            for start in range(0, len(weight) + 1, _CHUNK):
                weight.data[start : start + _CHUNK] = source.read(_CHUNK)
    return tuple(weights)
