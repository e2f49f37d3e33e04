"""A user's LLVM text, which is linked into the kernel that calls it."""

from collections.abc import Iterable, Sequence

import llvmlite.binding as llvm

from tilewright.backends.llvm.text import Signature
from tilewright.errors import Error
from tilewright.runtime.llvm import uninterrupted


@uninterrupted
def signatures_in(texts: Sequence[str]) -> dict[str, Signature]:
    """Of the functions that the texts define for others to call. As in TVM, the last counts."""
    found: dict[str, Signature] = {}
    for text in texts:
        try:
            module = llvm.parse_assembly(text, llvm.create_context())
            module.verify()
        except RuntimeError as error:
            raise Error(f"The imported LLVM text is not valid: {str(error).strip()}") from None
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                result, *parameters = map(str, function.global_value_type.elements)
                found[function.name] = Signature(result, tuple(parameters))
    return found


def link_in(module: llvm.ModuleRef, texts: Sequence[str], context: llvm.ContextRef) -> None:
    """What they define becomes private, so that it is inlined and other kernels can have it too."""
    own = {value.name for value in _definitions(module)}
    for text in reversed(texts):
        other = llvm.parse_assembly(text, context)
        taken = {value.name for value in _definitions(module)}
        _make_private(value for value in _definitions(other) if value.name in taken)
        other.triple, other.data_layout = module.triple, module.data_layout
        module.link_in(other)
    _make_private(value for value in _definitions(module) if value.name not in own)


def _definitions(module: llvm.ModuleRef) -> list[llvm.ValueRef]:
    return [x for x in (*module.functions, *module.global_variables) if not x.is_declaration]


def _make_private(values: Iterable[llvm.ValueRef]) -> None:
    for value in values:
        if value.linkage == llvm.Linkage.external:
            value.linkage = llvm.Linkage.internal
