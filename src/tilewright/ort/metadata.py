"""What a model says about itself, read from its bytes without touching the weights."""

import mmap
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from google.protobuf.message import DecodeError

from tilewright.frontends.onnx.fields import DELIMITED, FIRST_WITH_DEFAULTS, VARINT, fields, varint
from tilewright.ort import elements
from tilewright.ort.errors import InvalidArgument, InvalidProtobuf, NoSuchFile

Size = int | str | None

_NO_VERSION = 2**63 - 1


@dataclass
class NodeArg:
    """An input or an output. An open size is its name, or None."""

    name: str
    type: str
    shape: list[Size]
    is_ranked: bool = field(default=True, repr=False)  # or else `shape` is empty
    denotations: tuple[str, ...] = field(default=(), repr=False)  # of its axes


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Declarations:
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    overridable: list[NodeArg]
    domains: set[str]  # of its operators
    metadata: ModelMetadata


class _Message:
    """Its fields go by the numbers that onnx.proto gives them."""

    def __init__(self, *parts: memoryview) -> None:
        self.numbers: dict[int, int] = {}
        self._payloads: Mapping[int, list[memoryview]] = defaultdict(list)
        for content in parts:
            for tag, _, start, end in fields(content):
                if tag & 7 == DELIMITED:
                    self._payloads[tag >> 3].append(content[start:end])
                elif tag & 7 == VARINT:
                    unsigned, _ = varint(content, start)
                    self.numbers[tag >> 3] = unsigned - (unsigned >> 63 << 64)

    def has(self, number: int) -> bool:
        return bool(self._payloads[number])

    def text(self, number: int) -> str:
        return str(self._payloads[number][-1], "utf-8", "replace") if self.has(number) else ""

    def child(self, number: int) -> "_Message":
        return _Message(*self._payloads[number])

    def children(self, number: int) -> list["_Message"]:
        return list(map(_Message, self._payloads[number]))


def read_declarations(source: str | bytes) -> Declarations:
    title = source if isinstance(source, str) else "The model"
    content = memoryview(_mapped(source) if isinstance(source, str) else source)
    if bytes(content[4:8]) == b"ORTM":
        raise InvalidProtobuf(f"{title} is in ONNX Runtime's own format. Use the .onnx file.")
    try:
        if not (model := _Message(content)).has(7):
            raise InvalidArgument(f"{title} holds no graph. Download or export it again.")
        return _declarations(model)
    except (DecodeError, RecursionError):
        raise InvalidProtobuf(
            f"{title} is not an ONNX model, or it is cut off. Download or export it again."
        ) from None


def _mapped(path: str) -> mmap.mmap | bytes:
    try:
        with open(path, "rb") as file:
            is_empty = not os.fstat(file.fileno()).st_size
            return b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise NoSuchFile(f"Cannot read {path}: {error.strerror or error}.") from None


def _declarations(model: _Message) -> Declarations:
    graph = model.child(7)
    tensors = [*graph.children(5), *(sparse.child(1) for sparse in graph.children(15))]
    constants = {tensor.text(8) for tensor in tensors}
    inputs = list(map(_argument, graph.children(11)))
    has_defaults = model.numbers.get(1, 0) >= FIRST_WITH_DEFAULTS
    return Declarations(
        inputs=[argument for argument in inputs if argument.name not in constants],
        outputs=list(map(_argument, graph.children(12))),
        overridable=[arg for arg in inputs if has_defaults and arg.name in constants],
        domains={opset.text(1) for opset in model.children(8)},
        metadata=ModelMetadata(
            producer_name=model.text(2),
            graph_name=graph.text(2),
            domain=model.text(4),
            description=model.text(6),
            graph_description=graph.text(10),
            version=model.numbers.get(5, _NO_VERSION),
            custom_metadata_map={entry.text(1): entry.text(2) for entry in model.children(14)},
        ),
    )


def _argument(value: _Message) -> NodeArg:
    type_ = value.child(2)
    tensor = (type_.child(9).child(1) if type_.has(9) else type_).child(1)
    axes = tensor.child(2).children(1)
    denotations = tuple(axis.text(3) for axis in axes)
    return NodeArg(
        value.text(1), _type_name(type_), list(map(_size, axes)), tensor.has(2), denotations
    )


def _type_name(type_: _Message) -> str:
    for number, kind in ((4, "seq"), (9, "optional")):
        if type_.has(number):
            return f"{kind}({_type_name(type_.child(number).child(1))})"
    return f"tensor({elements.word(type_.child(1).numbers.get(1, 0))})"


def _size(axis: _Message) -> Size:
    return size if (size := axis.numbers.get(1, -1)) >= 0 else axis.text(2) or None
