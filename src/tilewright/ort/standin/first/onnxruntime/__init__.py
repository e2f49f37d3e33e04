"""Tilewright in ONNX Runtime's place. `tilewright.ort.install` puts this on the path."""

import pkgutil
import sys
from typing import NoReturn

from tilewright.ort import *  # noqa: F403
from tilewright.ort import __all__ as __all__
from tilewright.ort import capi
from tilewright.ort.errors import AbsentName

# ONNX Runtime's tools, such as its quantiser, are found where it is installed, but never its core.
__path__ = pkgutil.extend_path(__path__, __name__)  # noqa: F405
sys.modules[f"{__name__}.capi"] = capi
sys.modules.update({f"{__name__}.capi.{name}": getattr(capi, name) for name in capi.__all__})


def __getattr__(name: str) -> NoReturn:
    raise AbsentName(
        f"Tilewright, which stands in for ONNX Runtime here, has no onnxruntime.{name}. "
        "Run the part that needs it in a process of its own."
    )
