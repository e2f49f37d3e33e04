"""Writing LLVM IR as text: types, constants, and functions under construction."""

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from tilewright import dtypes
from tilewright.dtypes import BOOL, INDEX


@cache
def scalar_type(dtype: str) -> str:
    if dtype in ("bfloat", "half"):  # for some instructions; elsewhere, such a float is its bits
        return dtype
    if dtypes.is_float(dtype):
        return "float" if dtype == "float32" else "double"
    return "i1" if dtype == BOOL else f"i{8 * dtypes.byte_width(dtype)}"


def stored_dtype(dtype: str) -> str:
    """A bool is one bit in a register and one byte in memory."""
    return "uint8" if dtype == BOOL else dtype


def vector_type(element: str, lanes: int | None) -> str:
    return element if lanes is None else f"<{lanes} x {element}>"


def intrinsic_suffix(dtype: str, lanes: int | None) -> str:
    element = {"float": "f32", "double": "f64"}.get(scalar_type(dtype), scalar_type(dtype))
    return element if lanes is None else f"v{lanes}{element}"


@cache
def _type(dtype: str, lanes: int | None) -> str:
    return vector_type("ptr" if dtype == "ptr" else scalar_type(dtype), lanes)


class Value(NamedTuple):
    """An LLVM operand. `lanes` is None for a scalar. It prints with its type."""

    name: str
    dtype: str
    lanes: int | None = None

    @property
    def type(self) -> str:
        return _type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{_type(self.dtype, self.lanes)} {self.name}"


def literal(value: Any, dtype: str = INDEX, lanes: int | None = None) -> Value:
    if dtype == INDEX and lanes is None:  # by far the commonest
        return Value(str(int(value)), INDEX)
    if dtype in dtypes.HALVES or dtype in dtypes.TINY:  # these travel as their bits
        value = dtypes.bits_of(value, dtype)
    name = f"0x{struct.pack('>d', value).hex()}" if dtypes.is_float(dtype) else str(int(value))
    return Value(name if lanes is None else f"splat ({scalar_type(dtype)} {name})", dtype, lanes)


def string_constant(name: str, content: str) -> str:
    """The definition of a C string. Every byte that could end it is escaped."""
    data = content.encode() + b"\0"
    escaped = re.sub(rb"[^\w ]", lambda match: b"\\%02X" % match[0][0], data).decode()
    return f'{name} = private constant [{len(data)} x i8] c"{escaped}"'


def vector_literal(values: list[int], dtype: str) -> Value:
    element = scalar_type(dtype)
    return Value(f"<{', '.join([f'{element} {v:d}' for v in values])}>", dtype, len(values))


class Signature(NamedTuple):
    """A function's types, as LLVM spells them."""

    result: str
    parameters: tuple[str, ...]


@dataclass
class ModuleText:
    attributes: str
    imported: Mapping[str, Signature] = field(default_factory=dict)  # what will be linked in
    leaves_loops_to_llvm: bool = False
    declarations: dict[str, None] = field(default_factory=dict)
    definitions: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        attributes = f"attributes #0 = {{ {self.attributes} }}"
        return "\n".join([*self.declarations, *self.definitions, attributes, ""])


class Writer:
    """Appends instructions to `lines`, which its user may point at any open block."""

    def __init__(self, module: ModuleText) -> None:
        self.module = module
        self.lines: list[str] = []
        self.count = 0

    def fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def do(self, *instructions: str) -> None:
        self.lines.extend(instructions)

    def let(self, instruction: str, dtype: str, lanes: int | None = None) -> Value:
        name = self.fresh("%v")
        self.lines.append(f"{name} = {instruction}")
        return Value(name, dtype, lanes)

    def opaque(self, value: Value) -> Value:
        """The same number or pointer, but LLVM cannot tell. It costs no instruction."""
        return self.let(f'call {value.type} asm "", "=r,0"({value})', value.dtype)

    def binary(self, opcode: str, left: Value, right: Value) -> Value:
        dtype = BOOL if opcode.startswith(("icmp", "fcmp")) else left.dtype
        return self.let(f"{opcode} {left}, {right.name}", dtype, left.lanes)

    def convert(self, opcode: str, value: Value, dtype: str) -> Value:
        result_type = Value("", dtype, value.lanes).type
        return self.let(f"{opcode} {value} to {result_type}", dtype, value.lanes)

    def select(self, condition: Value, when_true: Value, when_false: Value) -> Value:
        instruction = f"select {condition}, {when_true}, {when_false}"
        return self.let(instruction, when_true.dtype, when_true.lanes)

    def call(
        self,
        function: str,
        *arguments: Value,
        dtype: str | None = None,
        lanes: int | None = None,
        flags: str = "",
        is_declared: bool = True,
    ) -> Value:
        """Call an outside function, whose result has `dtype` and `lanes` if it has one.

        LLVM declares an intrinsic by itself, and then adds the types to its name.
        """
        result = "void" if dtype is None else Value("", dtype, lanes).type
        types = ", ".join(argument.type for argument in arguments)
        if is_declared:
            self.module.declarations[f"declare {result} @{function}({types})"] = None
        instruction = f"call {flags}{result} @{function}({', '.join(map(str, arguments))})"
        if dtype is not None:
            return self.let(instruction, dtype, lanes)
        self.do(instruction)
        return Value("", "ptr")

    def broadcast(self, value: Value, lanes: int | None) -> Value:
        if value.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return Value(f"splat ({value})", value.dtype, lanes)
        empty = Value("poison", value.dtype, 1)
        single = self.let(f"insertelement {empty}, {value}, i64 0", value.dtype, 1)
        assert lanes is not None
        return self.shuffle(single, [0] * lanes)

    def shuffle(self, value: Value, picks: list[int]) -> Value:
        """Pick lanes. The one after the last is zero."""
        order = vector_literal(picks, "int32")
        instruction = f"shufflevector {value}, {value.type} zeroinitializer, {order}"
        return self.let(instruction, value.dtype, len(picks))

    def slice(self, value: Value, start: int, lanes: int) -> Value:
        """Zeros follow the last lane."""
        assert value.lanes is not None
        if (start, lanes) == (0, value.lanes):
            return value
        return self.shuffle(value, [min(start + lane, value.lanes) for lane in range(lanes)])

    def element_pointer(self, base: Value, offset: Value, dtype: str = "uint8") -> Value:
        element = scalar_type(stored_dtype(dtype))
        return self.let(f"getelementptr {element}, {base}, {offset}", "ptr", offset.lanes)

    def read(self, base: Value, byte_offset: int, dtype: str) -> Value:
        address = self.element_pointer(base, literal(byte_offset))
        return self.let(f"load {Value('', dtype).type}, {address}", dtype)

    def write(self, base: Value, byte_offset: int, value: Value) -> None:
        self.do(f"store {value}, {self.element_pointer(base, literal(byte_offset))}")
