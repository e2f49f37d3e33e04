"""A user's LLVM text, which is linked into the kernel that calls it."""

from collections.abc import Sequence

import llvmlite.binding as llvm

from tilewright.backends.llvm.text import Signature
from tilewright.errors import Error
from tilewright.runtime.llvm import uninterrupted


@uninterrupted
def signatures_in(texts: Sequence[str]) -> dict[str, Signature]:
    """Of the functions that the texts define for others to call."""
    found: dict[str, Signature] = {}
    for text in texts:
        try:
            module = llvm.parse_assembly(text, llvm.create_context())
            module.verify()
        except RuntimeError as error:
            raise Error(f"The imported LLVM text is not valid: {str(error).strip()}") from None
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                if function.name in found:
                    raise Error(f"Two imported sources define {function.name}. Keep one.")
                result, *parameters = map(str, function.global_value_type.elements)
                found[function.name] = Signature(result, tuple(parameters))
    return found


def link_in(module: llvm.ModuleRef, texts: Sequence[str], context: llvm.ContextRef) -> None:
    """What they define becomes private, so that it is inlined and other kernels can have it too."""
    own = {function.name for function in module.functions if not function.is_declaration}
    for text in texts:
        other = llvm.parse_assembly(text, context)
        other.triple, other.data_layout = module.triple, module.data_layout
        module.link_in(other)
    for value in (*module.functions, *module.global_variables):
        is_imported = not value.is_declaration and value.name not in own
        if is_imported and value.linkage == llvm.Linkage.external:
            value.linkage = llvm.Linkage.internal
