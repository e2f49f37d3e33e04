"""Makes `import tvm` find this package, and explains the names that it lacks."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from tilewright.errors import Error
from tilewright.tvm.absences import AbsentModule, AbsentName, explanation

_PACKAGE = __name__.rpartition(".")[0]


def install() -> None:
    """From now on, `import tvm` gives this package. Call it before the script's own imports."""
    for name, own in (("tvm", sys.modules[_PACKAGE]), ("vta", sys.modules[f"{_PACKAGE}.vta"])):
        if sys.modules.setdefault(name, own) is not own:
            raise Error(
                f"Another {name} is imported already. Call install() before `import {name}`."
            )


def namespace(name: str, /, **members: Any) -> Any:
    """A module of TVM's that is only a list of names."""
    module = sys.modules[f"{_PACKAGE}.{name}"] = ModuleType(f"{_PACKAGE}.{name}")
    vars(module).update(members, __all__=list(members))
    return module


def explain_absences() -> None:
    """Called once, when all of the package is loaded."""
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{_PACKAGE}."):
            vars(module)["__getattr__"] = partial(_refuse, module)
            # `from module import name` hides the message above, unless the module is a package.
            vars(module).setdefault("__path__", [])
    sys.meta_path.insert(0, _Finder())


def _explained(module: ModuleType, name: str) -> str:
    spelled = module.__name__.removeprefix("tilewright.")
    return explanation(f"{spelled}.{name}", vars(module).get("__all__", ()))


def _refuse(module: ModuleType, name: str) -> NoReturn:
    raise AttributeError(name) if name.startswith("__") else AbsentName(_explained(module, name))


class _Finder(MetaPathFinder):
    """Everything is loaded already, so a dotted name is a path of attributes."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent_name, _, name = fullname.rpartition(".")
        parent = sys.modules.get(parent_name)
        if parent is None or not f"{parent.__name__}.".startswith(f"{_PACKAGE}."):
            return None
        if not isinstance(module := vars(parent).get(name), ModuleType):
            raise AbsentModule(_explained(parent, name))
        return ModuleSpec(fullname, _Alias(module))


class _Alias(Loader):
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module
