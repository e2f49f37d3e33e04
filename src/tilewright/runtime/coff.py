"""Windows' object files, as far as LLVM writes them for x86-64: reading, and linking in one block.

LLVM's own linker for them maps code and constants separately, and ends the process if they land
more than 2 GB apart.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.errors import Error

_HEADER = struct.Struct("<HH4xII4x")
_SECTION = struct.Struct("<16xIII4xH2xI")
_SYMBOL = struct.Struct("<8sIh2xBB")
_RELOCATION = struct.Struct("<IIH")
_X86_64, _EXTERNAL, _HAS_MANY_RELOCATIONS = 0x8664, 2, 0x01000000
_ABSOLUTE, _FROM_BASE, _FROM_NEXT_BYTE = 1, 3, 4
_ALIGNMENT = 64
_JUMP_TO_NEXT_WORD = b"\xff\x25\0\0\0\0"


@dataclass(frozen=True)
class _Symbol:
    name: str
    offset: int
    section: int  # counted from 1; 0 if another file defines it
    is_global: bool


@dataclass(frozen=True)
class _Section:
    content: bytes
    relocations: Sequence[tuple[int, int, int]]  # the offset, the symbol's number and the kind


class Layout:
    """The sections of several objects, one after another."""

    def __init__(self, objects: Sequence[bytes]) -> None:
        self._image = bytearray()
        self.offsets: dict[str, int] = {}  # of the global symbols
        self._patches: list[tuple[int, int, int | str]] = []  # the place, the kind and the target
        for code in objects:
            self._add(code)
        named = {target for *_, target in self._patches if isinstance(target, str)}
        # A library may lie anywhere, so each of its functions is reached through a jump.
        self.imports = sorted(named - self.offsets.keys())
        for name in self.imports:
            self.offsets[name] = self._append(_JUMP_TO_NEXT_WORD + bytes(8))
        self.size = len(self._image)

    def image(self, base: int, address_of: Callable[[str], int]) -> bytes:
        """What memory must hold at `base`. `address_of` finds each of the `imports`."""
        image = self._image.copy()
        for name in self.imports:
            word = self.offsets[name] + len(_JUMP_TO_NEXT_WORD)
            struct.pack_into("<Q", image, word, address_of(name))
        for place, kind, target in self._patches:
            offset = self.offsets[target] if isinstance(target, str) else target
            shape, origin = {
                _ABSOLUTE: ("<q", -base),
                _FROM_BASE: ("<i", 0),
                _FROM_NEXT_BYTE: ("<i", place + 4),
            }[kind]
            (addend,) = struct.unpack_from(shape, image, place)
            struct.pack_into(shape, image, place, addend + offset - origin)
        return bytes(image)

    def _add(self, code: bytes) -> None:
        machine, section_count, table, symbol_count = _HEADER.unpack_from(code)
        if machine != _X86_64:
            raise Error("On Windows, Tilewright needs an x86-64 CPU and a Python that is for one.")
        sections = [_section(code, number) for number in range(section_count)]
        starts = [0, *(self._append(section.content) for section in sections)]
        targets: dict[int, int | str] = {}
        for number, symbol in _symbols(code, table, symbol_count):
            if symbol.section <= 0:
                targets[number] = symbol.name
                continue
            targets[number] = offset = starts[symbol.section] + symbol.offset
            if symbol.is_global:
                self.offsets[symbol.name] = offset
        for start, section in zip(starts[1:], sections, strict=True):
            self._patches += [(start + at, kind, targets[n]) for at, n, kind in section.relocations]

    def _append(self, content: bytes) -> int:
        self._image += bytes(-len(self._image) % _ALIGNMENT) + content
        return len(self._image) - len(content)


def library_of(symbol: str) -> str:
    """Which of Windows' DLLs has a function that kernels or an export's runtime call."""
    return "ntdll" if symbol == "__chkstk" else "kernel32" if symbol[0].isupper() else "ucrtbase"


def _section(code: bytes, number: int) -> _Section:
    place = _HEADER.size + number * _SECTION.size
    size, start, table, count, flags = _SECTION.unpack_from(code, place)
    if flags & _HAS_MANY_RELOCATIONS:  # whose number is then the first of them
        count, table = _RELOCATION.unpack_from(code, table)[0] - 1, table + _RELOCATION.size
    relocations = _RELOCATION.iter_unpack(code[table : table + count * _RELOCATION.size])
    return _Section(code[start : start + size] if start else bytes(size), list(relocations))


def _symbols(code: bytes, table: int, count: int) -> Iterator[tuple[int, _Symbol]]:
    strings, number = table + count * _SYMBOL.size, 0
    while number < count:
        place = table + number * _SYMBOL.size
        name, offset, section, storage, extra_records = _SYMBOL.unpack_from(code, place)
        if not any(name[:4]):  # a long name is in the table of strings
            start = strings + int.from_bytes(name[4:], "little")
            name = code[start : code.index(0, start)]
        yield number, _Symbol(name.rstrip(b"\0").decode(), offset, section, storage == _EXTERNAL)
        number += 1 + extra_records
