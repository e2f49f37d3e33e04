"""`te.hybrid.script`."""

from collections.abc import Callable
from functools import update_wrapper
from types import FunctionType
from typing import Any

from tilewright.errors import Error, refusing_excess
from tilewright.loops.expr import Expr
from tilewright.te.hybrid.parser import HybridScript, compiled
from tilewright.te.hybrid.python import with_script_functions
from tilewright.tensors.tensor import Tensor


def script(pyfunc: Callable[..., Any]) -> Callable[..., Any]:
    """Given arrays, the function runs as Python. Given tensors, it gives tensors."""
    if not isinstance(pyfunc, FunctionType):
        raise Error(f"A hybrid script is a function that is written with def, not {pyfunc!r}.")
    return update_wrapper(_Script(pyfunc), pyfunc)


class _Script(HybridScript):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if not _is_symbolic([*arguments, *keywords.values()]):
            return with_script_functions(self.function)(*arguments, **keywords)
        with refusing_excess(f"The script {self.function.__name__}"):
            return compiled(self, arguments, keywords)


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_symbolic, value))
    return isinstance(value, Tensor | Expr)
