"""Runs code for x86's dot-product instructions on CPUs that lack them.

Each call of a missing instruction goes to a function that does what Intel's manual says of it.
"""

import re

import pytest

from tilewright.compiler import native
from tilewright.runtime import host
from tilewright.target import Machine

# The types of a word's parts, how each factor is widened, and how many parts there are.
_INTEGER = {"vpdpbusd": ("i8", "zext", "sext", 4), "vpdpwssd": ("i16", "sext", "sext", 2)}
_DECLARATION = re.compile(
    r"declare <(\d+) x \w+> @llvm\.(x86\.\w+\.(vpdpbusd|vpdpwssd|dpbf16ps)\.\d+)\(.*\)"
)


def _definition(match):
    lanes, name, instruction = int(match[1]), match[2], match[3]
    part, *widenings, depth = _INTEGER.get(instruction, ("i16", "zext", "zext", 2))
    is_float, count = instruction not in _INTEGER, lanes * depth
    element, prefix = ("float", "f") if is_float else ("i32", "")
    word = f"<{count} x bfloat>" if is_float else f"<{lanes} x i32>"
    total, wide, lines = f"<{lanes} x {element}>", f"<{count} x {element}>", []
    for factor, widening in zip("ab", widenings, strict=True):
        lines += [
            f"%{factor}.parts = bitcast {word} %{factor} to <{count} x {part}>",
            f"%{factor}.bits = {widening} <{count} x {part}> %{factor}.parts to <{count} x i32>",
            f"%{factor}.high = shl <{count} x i32> %{factor}.bits, splat (i32 {16 * is_float})",
            f"%{factor}.wide = bitcast <{count} x i32> %{factor}.high to {wide}",
        ]
    lines.append(f"%products = {prefix}mul {wide} %a.wide, %b.wide")
    for number in range(depth):
        picks = ", ".join(f"i32 {lane * depth + number}" for lane in range(lanes))
        lines += [
            f"%term{number} = shufflevector {wide} %products, {wide} poison, "
            f"<{lanes} x i32> <{picks}>",
            f"%sum{number + 1} = {prefix}add {total} %sum{number}, %term{number}",
        ]
    header = f"define internal {total} @emulated.{name}({total} %sum0, {word} %a, {word} %b) #0 {{"
    return "\n".join([header, *lines, f"ret {total} %sum{depth}", "}"])


def emulated(source):
    for match in _DECLARATION.finditer(source):
        source = source.replace(match[0], _definition(match))
        source = source.replace(f"@llvm.{match[2]}(", f"@emulated.{match[2]}(")
    return source


def emulate(cpu, monkeypatch):
    """The target string for an x86 CPU, whose code will then run here."""
    target = f"llvm -mcpu={cpu}"
    if "sse2" not in host.features() or not Machine(target).vector_unit.features <= host.features():
        pytest.skip(f"needs the vectors of {cpu}")
    if not Machine(target).extensions <= host.features():
        translate = native.translate_kernel
        monkeypatch.setattr(native, "translate_kernel", lambda *a: emulated(translate(*a)))
        monkeypatch.setattr(native, "extensions_for", lambda *_: frozenset())
    return target
