"""`tvm.relay.testing`: well-known networks with made-up weights, named as TVM names them."""

from typing import Any

from tilewright.frontends.relay.model import infer_types
from tilewright.frontends.relay.syntax import Expr, Function, IRModule
from tilewright.tvm.relay.testing import (
    dcgan,
    densenet,
    dqn,
    inception_v3,
    init,
    layers,
    lstm,
    mlp,
    mobilenet,
    resnet,
    resnet_3d,
    squeezenet,
    synthetic,
    vgg,
)
from tilewright.tvm.relay.testing.init import create_workload

__all__ = [
    "create_workload", "dcgan", "densenet", "dqn", "inception_v3", "init", "layers", "lstm", "mlp",
    "mobilenet", "resnet", "resnet_3d", "run_infer_type", "squeezenet", "synthetic", "vgg",
]  # fmt: skip


def run_infer_type(expr: Any) -> Expr:
    module = IRModule.from_expr(expr)
    infer_types(module)
    return expr if isinstance(expr, Function) else module["main"].body
