"""`tvm.autotvm`, on Tilewright's tuner."""

from tilewright.tvm.autotvm import callback, graph_tuner, measure, record, task, tuner
from tilewright.tvm.autotvm.dispatcher import apply_graph_best, apply_history_best
from tilewright.tvm.autotvm.measure import LocalBuilder, LocalRunner, RPCRunner, measure_option
from tilewright.tvm.autotvm.record import MeasureErrorNo, MeasureInput, MeasureResult
from tilewright.tvm.autotvm.templates import get_config, template

__all__ = [
    "LocalBuilder", "LocalRunner", "MeasureErrorNo", "MeasureInput", "MeasureResult", "RPCRunner",
    "apply_graph_best", "apply_history_best", "callback", "get_config", "graph_tuner", "measure",
    "measure_option", "record", "task", "template", "tuner",
]  # fmt: skip
