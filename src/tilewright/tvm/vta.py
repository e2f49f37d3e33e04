"""What `import vta` gives a script: `tilewright.vta`, with TVM's modules and targets."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from tilewright.errors import Error
from tilewright.tvm import kernels
from tilewright.tvm.imports import namespace
from tilewright.tvm.rpc import LocalSession
from tilewright.vta import Environment, get_env, lower, simulator

__all__ = [
    "Environment", "build", "build_config", "get_env", "lower", "program_fpga", "reconfig_runtime",
    "testing",
]  # fmt: skip


def build(
    inputs: Any, args: Any = None, target: Any = "ext_dev", *others: Any, **keywords: Any
) -> Any:
    return kernels.build(inputs, args, target, *others, **keywords)


def build_config(debug_flag: int = 0, **passes: Any) -> AbstractContextManager[None]:
    """TVM's passes have no counterparts to switch off. `lower` shows the instructions."""
    return nullcontext()


def program_fpga(remote: Any, bitstream: Any = None) -> NoReturn:
    raise Error("VTA's boards, such as pynq, ultra96 and de10nano, are not supported. Use 'sim'.")


def _run(run_func: Callable[..., Any]) -> None:
    run_func(get_env(), LocalSession())


reconfig_runtime = program_fpga
testing = namespace(
    "vta.testing",
    run=_run,
    simulator=namespace(
        "vta.testing.simulator",
        stats=simulator.stats,
        clear_stats=simulator.clear_stats,
        enabled=lambda: True,
    ),
)
