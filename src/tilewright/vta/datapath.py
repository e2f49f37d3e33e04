"""The GEMM unit and the ALU, as kernels. Each takes the addresses of every step, and updates the
accumulators where they lie."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tilewright import te
from tilewright.vta.configuration import Configuration, Memory
from tilewright.vta.instructions import Operation


@te.hybrid.script
def _gemm(
    shape: Any, totals_at: Any, inputs_at: Any, weights_at: Any, inputs: Any, weights: Any
) -> Any:
    totals = te.hybrid.output_tensor(shape, "int32")
    for step in range(totals_at.shape[0]):
        total_at, input_at, weight_at = totals_at[step], inputs_at[step], weights_at[step]
        for row in range(shape[1]):
            for column in range(shape[2]):
                total = totals[total_at, row, column]
                for k in range(shape[2]):
                    total += np.int32(inputs[input_at, row, k]) * weights[weight_at, column, k]
                totals[total_at, row, column] = total
    return totals


@te.hybrid.script
def _alu(
    shape: Any, totals_at: Any, sources_at: Any, operation: Any, is_immediate: Any, immediate: Any
) -> Any:
    totals = te.hybrid.output_tensor(shape, "int32")
    for step in range(totals_at.shape[0]):
        total_at, source_at = totals_at[step], sources_at[step]
        for row in range(shape[1]):
            for column in range(shape[2]):
                left = totals[total_at, row, column]
                right = immediate if is_immediate else totals[source_at, row, column]
                if operation == Operation.MIN.value:
                    left = min(left, right)
                elif operation == Operation.MAX.value:
                    left = max(left, right)
                elif operation == Operation.ADD.value:
                    left += right
                elif operation == Operation.SHIFT.value:
                    left = left >> right if right >= 0 else left << -right
                else:
                    left *= right
                totals[total_at, row, column] = left
    return totals


class Datapath(NamedTuple):
    gemm: Callable[..., None]
    alu: Callable[..., None]


@cache
def datapath(configuration: Configuration) -> Datapath:
    def shape_of(memory: Memory) -> tuple[int, ...]:
        return configuration.entries(memory), *configuration.entry_shape(memory)

    def built(script: Callable[..., Any], *arguments: Any) -> Callable[..., None]:
        totals = script(shape_of(Memory.ACCUMULATORS), *arguments)
        return te.build(te.create_schedule(totals), [*arguments, totals], threads=1)

    count = te.var("count")
    addresses = [te.placeholder((count,), "int64") for _ in range(3)]
    factors = [
        te.placeholder(shape_of(memory), "int8") for memory in (Memory.INPUTS, Memory.WEIGHTS)
    ]
    settings = (
        te.var("operation", "int32"),
        te.var("is_immediate", "bool"),
        te.var("immediate", "int32"),
    )
    return Datapath(built(_gemm, *addresses, *factors), built(_alu, *addresses[:2], *settings))
