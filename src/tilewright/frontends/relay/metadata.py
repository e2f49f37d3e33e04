"""The JSON object after the last definition of a Relay file, which `meta[...][i]` refers to."""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import Parameter
from typing import Any

from tilewright.errors import Error
from tilewright.frontends.relay.params import decode_tensor, encode_tensor
from tilewright.runtime.memory import Array

CONSTANTS = "relay.Constant"


def encode(constants: Sequence[Array]) -> str:
    numbers = range(len(constants))
    nodes = [
        {"type_key": ""},
        {"type_key": "Map", "keys": [CONSTANTS], "data": [2]},
        {"type_key": "Array", "data": [3 + number for number in numbers]},
        *(
            {"type_key": CONSTANTS, "attrs": {"_checked_type_": "0", "data": str(n), "span": "0"}}
            for n in numbers
        ),
    ]
    tensors = [base64.b64encode(encode_tensor(array)).decode() for array in constants]
    content = {"root": 1, "nodes": nodes, "b64ndarrays": tensors, "attrs": {"tvm_version": "0.7.0"}}
    return json.dumps(content, indent=2)


class Metadata:
    def __init__(self, content: Any) -> None:
        """`content` is None for a file without the section."""
        self._content = content

    def constant(self, number: int) -> Array:
        with self._entry(CONSTANTS, number) as node:
            record = base64.b64decode(self._content["b64ndarrays"][int(node["attrs"]["data"])])
            return decode_tensor(record, f"meta[{CONSTANTS}][{number}]")

    def attributes(self, key: str, number: int, known: Mapping[str, Parameter]) -> dict[str, Any]:
        """Every field is a string there, so its kind has to come from the operator."""
        with self._entry(key, number) as node:
            fields = node["attrs"].items()
            values = {n: self._field(v, known[n].annotation) for n, v in fields if n in known}
            if others := [n for n, v in fields if n not in known and v not in ("", "0")]:
                raise Error(f"The attribute {others[0]!r} in meta[{key}][{number}] is unknown.")
            return values

    def _field(self, text: str, kind: Any) -> Any:
        if kind in (int, bool, float):
            return float(text) if kind is float else int(text)
        return text if kind is str and not text.isdecimal() else self._object(int(text))

    def _object(self, number: int) -> Any:
        node = self._content["nodes"][number]
        match node["type_key"]:
            case "":
                return None
            case "Array":
                return tuple(map(self._object, node.get("data", ())))
            case "IntImm" | "UIntImm":
                return int(node["attrs"]["value"])
            case "FloatImm":
                return float(node["attrs"]["value"])
        return node["repr_str"]

    @contextmanager
    def _entry(self, key: str, number: int) -> Iterator[Any]:
        if self._content is None:
            raise Error(
                f"meta[{key}][{number}] has no value, since the text has no #[metadata] section. "
                "Write it again with astext(show_meta_data=True)."
            )
        try:
            nodes = self._content["nodes"]
            root = nodes[self._content["root"]]
            yield nodes[nodes[root["data"][root["keys"].index(key)]]["data"][number]]
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise Error(
                f"meta[{key}][{number}] is missing from the metadata, or damaged."
            ) from None
