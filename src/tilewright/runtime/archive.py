"""The saved-model file: an uncompressed ZIP archive. docs/saved-models.md describes it."""

import hashlib
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, BinaryIO

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.files import PathLike, reading, replacing
from tilewright.runtime import host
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
from tilewright.runtime.state import Cache, Carried, State

FORMAT = "tilewright model"
VERSION = 2
_ROLES = ("fallback", "overriding")  # in which a program holds another
_MANIFEST = "manifest.json"
_ZIP_MAGIC = b"PK\x03\x04"
# Small enough to stay in cache between the read, the checksum and the copy.
_CHUNK = 1 << 18


def write_program(
    program: Program,
    path: PathLike,
    notes: Mapping[str, Any] | None = None,
    *,
    is_private: bool = False,
) -> None:
    """`notes` are for `tilewright.tvm`, whose libraries may be parts of a model, and for caches."""
    if program.unloaded_siblings:
        raise Error(
            "Only one CPU's part of this portable model was loaded, so saving would lose the rest. "
            "Copy its file."
        )
    program.check_can_leave_process("saved")
    plainest, *faster = sorted((program, *program.siblings), key=lambda p: len(p.platform.features))
    members = _Members(shares=bool(faster) or len(plainest.versions) > 1)
    manifest = {"format": FORMAT, "version": VERSION, **_described(plainest, "", members)}
    if notes is not None:
        manifest["tvm"] = notes
    if faster:
        manifest["faster"] = [
            _described(other, f"faster/{number}/", members) for number, other in enumerate(faster)
        ]
    mode = 0o600 if is_private else 0o666
    with replacing(path, mode) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in {_MANIFEST: json.dumps(manifest, indent=1), **members}.items():
            archive.writestr(zipfile.ZipInfo(name), content)


class _Members(dict[str, Any]):
    """The archive's content, by name."""

    def __init__(self, shares: bool) -> None:
        """Looking for equal weights takes time, which pays only if several programs share them."""
        self._shares = shares
        self._names: dict[bytes, str] = {}

    def add_weight(self, name: str, weight: Array) -> str:
        """Gives the name under which it is stored."""
        if self._shares:
            name = self._names.setdefault(hashlib.sha256(weight.data).digest(), name)
        self[name] = weight.data
        return name


def _described(program: Program, folder: str, members: _Members) -> dict[str, Any]:
    """A program's entry in the manifest. Its code and its weights are added to `members`."""
    entry: dict[str, Any] = {
        "platform": asdict(program.platform),
        "inputs": list(map(asdict, program.inputs)),
        "outputs": list(map(asdict, program.outputs)),
        "sizes": program.sizes,
        "requirements": program.requirements,
        "steps": list(map(asdict, program.steps)),
        "arena_bytes": program.arena_bytes,
        "heap_slots": program.heap_slots,
        "draws": program.draws,
        "unshared": program.unshared,
        "objects": len(program.objects),
        "weights": [
            members.add_weight(f"{folder}weights/{number}", weight)
            for number, weight in enumerate(program.weights)
        ],
        "defaults": {
            name: {
                "shape": array.shape,
                "bytes": members.add_weight(
                    f"{folder}defaults/{number}", array.ravel().view(np.uint8)
                ),
            }
            for number, (name, array) in enumerate(program.defaults.items())
        },
    }
    members |= {f"{folder}objects/{number}": code for number, code in enumerate(program.objects)}
    if program.state:
        entry["state"] = asdict(program.state)
    if code := program.device:
        entry["device"] = {
            "gpu": asdict(code.gpu),
            "modules": list(map(list, code.modules)),
            "kernels": list(map(asdict, code.kernels)),
            "filled_inputs": code.filled_inputs,
        }
        for number, module in enumerate(code.modules):
            members |= {f"{folder}modules/{number}.{form}": module[form] for form in module}
    for role in _ROLES:
        if version := getattr(program, role):
            entry[role] = _described(version, f"{folder}{role}/", members)
    return entry


def is_archive(path: PathLike) -> bool:
    with reading(path) as file:
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC


def read_program(path: PathLike) -> Program:
    program, notes = read_noted_program(path)
    if notes.get("kind", "model") != "model":
        raise Error(
            f"{path} holds one kernel, or a model's code without its weights. Open it with "
            "tilewright.tvm.runtime.load_module."
        )
    return program


def read_noted_program(path: PathLike) -> tuple[Program, dict[str, Any]]:
    if not is_archive(path):
        raise Error(
            f"{path} is not a saved Tilewright model. If it is an ONNX file, compile it first. "
            "If TVM built it, build it again from its source."
        )
    with reading(path) as file:
        try:
            return _read(file, path)
        except (
            zipfile.BadZipFile,
            AttributeError,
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


def _read(file: BinaryIO, path: PathLike) -> tuple[Program, dict[str, Any]]:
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
        return _read_fastest(archive, manifest), dict(manifest.get("tvm", {}))


def _read_fastest(archive: zipfile.ZipFile, manifest: Mapping[str, Any]) -> Program:
    """Of the programs that this CPU has the instructions for."""
    entries = {"": manifest} | {f"faster/{n}/": e for n, e in enumerate(manifest.get("faster", ()))}
    platforms = {key: Platform(**_with_tuples(entry["platform"])) for key, entry in entries.items()}
    *_, folder = (k for k, p in platforms.items() if not k or host.features() >= set(p.features))
    entry = entries[folder]
    if manifest["version"] == 1:
        entry = _from_version_1(entry, folder)
    weights = _read_weights(archive, _weight_names(entry))
    others = tuple(platform for key, platform in platforms.items() if key != folder)
    return replace(_read_program(archive, entry, folder, weights), unloaded_siblings=others)


def _from_version_1(entry: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """That counts the weights, and says for each which of the plainest program's it is, if any."""
    names = [
        f"{folder}weights/{number}" if shared is None else f"weights/{shared}"
        for number, shared in enumerate(entry.get("shared", [None] * entry["weights"]))
    ]
    return {**entry, "weights": names, "draws": False, "unshared": [], "defaults": {}}


def _weight_names(entry: Mapping[str, Any]) -> list[str]:
    own = [*entry["weights"], *(default["bytes"] for default in entry["defaults"].values())]
    others = (name for role in _ROLES if role in entry for name in _weight_names(entry[role]))
    return list(dict.fromkeys([*own, *others]))


def _read_program(
    archive: zipfile.ZipFile, entry: Mapping[str, Any], folder: str, weights: Mapping[str, Array]
) -> Program:
    inputs = tuple(TensorInfo(**_with_tuples(info)) for info in entry["inputs"])
    types = {info.name: info.dtype for info in inputs}
    fallback, overriding = (
        _read_program(archive, entry[role], f"{folder}{role}/", weights) if role in entry else None
        for role in _ROLES
    )
    return Program(
        platform=Platform(**_with_tuples(entry["platform"])),
        inputs=inputs,
        outputs=tuple(TensorInfo(**_with_tuples(info)) for info in entry["outputs"]),
        sizes=tuple(entry["sizes"]),
        requirements=tuple(entry["requirements"]),
        steps=tuple(Step(**_with_tuples(step)) for step in entry["steps"]),
        arena_bytes=entry["arena_bytes"],
        heap_slots=entry["heap_slots"],
        objects=tuple(archive.read(f"{folder}objects/{n}") for n in range(entry["objects"])),
        weights=tuple(weights[name] for name in entry["weights"]),
        device=_read_device(archive, entry["device"], folder) if "device" in entry else None,
        draws=entry["draws"],
        unshared=tuple(entry["unshared"]),
        state=_read_state(entry["state"]) if "state" in entry else None,
        fallback=fallback,
        overriding=overriding,
        defaults={
            name: weights[at["bytes"]].view(dtypes.to_numpy(types[name])).reshape(at["shape"])
            for name, at in entry["defaults"].items()
        },
    )


def _read_device(archive: zipfile.ZipFile, entry: Mapping[str, Any], folder: str) -> DeviceCode:
    modules = tuple(
        {form: archive.read(f"{folder}modules/{number}.{form}") for form in forms}
        for number, forms in enumerate(entry["modules"])
    )
    kernels = tuple(DeviceKernel(**_with_tuples(kernel)) for kernel in entry["kernels"])
    return DeviceCode(Gpu(**entry["gpu"]), modules, kernels, tuple(entry.get("filled_inputs", ())))


def _read_state(entry: Mapping[str, Any]) -> State:
    parts = {
        "swapped": [Carried(**_with_tuples(tensor)) for tensor in entry["swapped"]],
        "caches": [Cache(**_with_tuples(cache)) for cache in entry["caches"]],
        "sources": _with_tuples(entry["sources"]),
    }
    return State(**_with_tuples({**entry, **parts}))


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(fields[key]) if isinstance(fields[key], list) else fields[key] for key in fields
    }


def _read_weights(archive: zipfile.ZipFile, names: Sequence[str]) -> dict[str, Array]:
    members = list(map(archive.getinfo, names))
    weights = allocate_all([member.file_size for member in members], "The model's weights")
    for member, weight in zip(members, weights, strict=True):
        with archive.open(member) as source:
            # At least one read, since only a read compares the checksum.
            for start in range(0, len(weight) + 1, _CHUNK):
                weight.data[start : start + _CHUNK] = source.read(_CHUNK)
    return dict(zip(names, weights, strict=True))
