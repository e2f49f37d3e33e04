"""Makes `import onnxruntime` find this package.

Two folders go on `sys.path`, which `multiprocessing` hands to the processes that it spawns. The
first has a package that stands in for ONNX Runtime's. The last has what applications need if that
is not installed: a distribution's version, and a helper from its tools.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright.locks import no_fork

_FIRST, _LAST = (str(Path(__file__).parent / "standin" / end) for end in ("first", "last"))
_NAME, _CORE = "onnxruntime", "onnxruntime.capi."


def install() -> None:
    """From now on, `import onnxruntime` gives Tilewright's sessions."""
    with no_fork:
        if _FIRST in sys.path:
            return
        sys.path[:] = [_FIRST, *sys.path, _LAST]
        replaced = {
            name: module
            for name in list(sys.modules)
            if (name == _NAME or f"{name}.".startswith(_CORE)) and (module := sys.modules.pop(name))
        }
        message = "Tilewright runs this program's ONNX models, in place of ONNX Runtime."
        if _NAME in replaced:
            _rebind(replaced[_NAME], importlib.import_module(_NAME), replaced)
            message += " That was imported already, and keeps the sessions and subclasses it has."
    print(message, file=sys.stderr)


def _rebind(old: ModuleType, new: ModuleType, replaced: dict[str, ModuleType]) -> None:
    """Redirects the global names that earlier imports have bound."""
    successors: dict[int, Any] = {}
    for name in replaced.keys() & sys.modules.keys():
        before, after = vars(replaced[name]), vars(sys.modules[name])
        successors[id(replaced[name])] = sys.modules[name]
        shared = (key for key in after.get("__all__", ()) if callable(before.get(key)))
        successors |= {id(before[key]): after[key] for key in shared}
    # Its tools, such as the quantiser, stay.
    tools = (key for key in vars(old) if f"{_NAME}.{key}" in sys.modules)
    vars(new).update({key: sys.modules[f"{_NAME}.{key}"] for key in tools})
    # Its core is left as it is, for the sessions that exist.
    for module in [old, *sys.modules.values()]:
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # which wakes no lazy module
            names.update({k: successors[id(v)] for k, v in names.items() if id(v) in successors})
