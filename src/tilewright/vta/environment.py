"""What a schedule needs to know of the accelerator: its sizes, scopes, pragmas and intrinsic."""

from collections.abc import Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from tilewright import te, tir
from tilewright.vta.configuration import SCOPES, Configuration
from tilewright.vta.instructions import layouts

DMA, ALU, SKIPPED = "dma_copy", "alu", ("skip_dma_copy", "skip_alu")
GEMM, RESET, NOTHING = "vta_gemm", "vta_reset", "vta_nothing"


class Environment:
    """One design of the accelerator. Under `with`, it is the one that is compiled for."""

    TARGET, HW_VER, target, target_host = "sim", "0.0.2", "vta", "llvm"
    INP_WIDTH = WGT_WIDTH = OUT_WIDTH = 8
    ACC_WIDTH = 32
    inp_dtype = wgt_dtype = out_dtype = "int8"
    acc_dtype = "int32"
    inp_scope, wgt_scope, acc_scope = SCOPES
    dma_copy, alu = DMA, ALU

    def __init__(self, cfg: Mapping[str, Any] | None = None) -> None:
        """`cfg` has any of the settings of a vta_config.json."""
        self._configuration = configuration = Configuration.of(cfg or {})
        layouts(configuration)  # refuses a design whose instructions would be too long
        vars(self).update(configuration.settings)
        self.BATCH = configuration.batch
        self.BLOCK_IN = self.BLOCK_OUT = configuration.block
        self.gemm = _gemm(configuration, RESET, GEMM)
        # These leave a part of the work out, to show what the rest costs.
        self.mock = SimpleNamespace(
            dma_copy=SKIPPED[0], alu=SKIPPED[1], gemm=_gemm(configuration, NOTHING, NOTHING)
        )

    def __enter__(self) -> "Environment":
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])


def _gemm(configuration: Configuration, reset: str, update: str) -> Any:
    """totals += inputs @ weights.T, on one entry of each."""
    batch, block = configuration.batch, configuration.block
    inputs = te.placeholder((batch, block), "int8", "inputs")
    weights = te.placeholder((block, block), "int8", "weights")
    k = te.reduce_axis((0, block))
    totals = te.compute(
        (batch, block),
        lambda i, j: te.sum(inputs[i, k].astype("int32") * weights[j, k].astype("int32"), k),
        "totals",
    )
    binds = {
        x: tir.decl_buffer(
            x.shape,
            x.dtype,
            x.name,
            scope=scope,
            offset_factor=configuration.entry_elements(memory),
        )
        for x, (scope, memory) in zip((inputs, weights, totals), SCOPES.items(), strict=True)
    }

    def code(ins: Any, outs: Any) -> tuple[Any, ...]:
        total, factors = outs[0].access_ptr("rw"), [factor.access_ptr("r") for factor in ins]
        return (
            None,
            tir.call_extern("int32", reset, total),
            tir.call_extern("int32", update, total, *factors),
        )

    return te.decl_tensor_intrin(totals.op, code, "GEMM", binds)


_entered: ContextVar[tuple[Environment, ...]] = ContextVar("environments", default=())
_DEFAULT = Environment()


def get_env() -> Environment:
    """That of the enclosing `with`, or else the default design."""
    return (_DEFAULT, *_entered.get())[-1]
