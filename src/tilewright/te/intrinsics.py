"""`te.decl_tensor_intrin`: a user's formula and code, as an intrinsic for `tensorize`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tilewright.errors import Error
from tilewright.loops import index
from tilewright.loops.arithmetic import TRUE
from tilewright.loops.expr import Expr, Load
from tilewright.loops.rewrite import substitute
from tilewright.loops.stmt import Stmt, block
from tilewright.schedule.bounds import Condition, requirements_of
from tilewright.schedule.intrinsic import Code, Fragment, Intrinsic, Mismatch
from tilewright.te.buffers import Binding, Buffer, decl_buffer
from tilewright.te.ir_builder import statement_of
from tilewright.te.routines import made_safe
from tilewright.tensors.tensor import Operation, Tensor


def decl_tensor_intrin(
    op: Operation | Tensor,
    fcompute: Callable[[list[Buffer], list[Buffer]], Any],
    name: str = "tensor_intrin",
    binds: Mapping[Tensor, Buffer] | None = None,
    scalar_params: None = None,
    default_buffer_params: Mapping[str, Any] | None = None,
) -> Intrinsic:
    """Pairs a formula on placeholders with the code `fcompute(ins, outs)`, which does the same.

    That gives a body or, for a reduction that goes on outside it, (body, reset, update).
    """
    op = op.op if isinstance(op, Tensor) else op
    if not isinstance(op, Operation) or op.body is None or op.others:
        raise Error(f"{name} needs the operation of a te.compute that has one result.")
    if scalar_params or not all(tensor.is_placeholder for tensor in op.input_tensors):
        raise Error(f"The formula of {name} must read only placeholders, which may have no axes.")
    requirements_of([op.tensor])  # refuses a formula that reads outside them
    tensors = [op.tensor, *op.input_tensors]
    output, *inputs = buffers = [
        (binds or {}).get(t)
        or decl_buffer(t.shape, t.dtype, t.name, **(default_buffer_params or {}))
        for t in tensors
    ]
    given = fcompute(inputs, [output])
    parts = [*given] if isinstance(given, list | tuple) else [given]
    body, reset, update = parts + [None] * (3 - len(parts)) if len(parts) in (1, 3) else [None] * 3
    if body is None and (reset is None or update is None):
        raise Error(f"The function of {name} must return a body, or (body, reset, update).")

    def code(operands: Sequence[Buffer], *parts: object) -> Code | None:
        if any(part is None for part in parts):
            return None
        statement = block(statement_of(part, name) for part in parts)
        arrays = [buffer._array for buffer in operands]
        return partial(_instance, operands, *made_safe(statement, name, arrays[1:], arrays[:1]))

    return Intrinsic(
        name,
        op.tensor,
        code(buffers, update),
        runs_on=lambda machine: True,
        scopes={
            t: (b.scope(),) for t, b in zip(tensors, buffers, strict=True) if b.scope() != "global"
        },
        body=code(buffers, body) or code(buffers, reset, update),
        reset=code([output], reset),
    )


def _instance(
    buffers: Sequence[Buffer],
    statement: Stmt,
    conditions: Sequence[Condition],
    *fragments: Fragment[Expr],
) -> Stmt:
    binding = Binding()
    for buffer, fragment in zip(buffers, fragments, strict=True):
        element, variables = fragment.element, fragment.variables
        if not isinstance(element, Load):
            raise Mismatch(f"{buffer.name} must be in memory, but is {element}. Do not inline it")
        strides = [index.stride_of(element.buffer.offset(element.operands), v) for v in variables]
        if any(stride is None for stride in strides) or element.may_fail:
            raise Mismatch(f"the elements {element} must be evenly spaced")
        start = substitute(element, dict.fromkeys(variables, 0))
        assert isinstance(start, Load)
        shape = tuple(index.plain(v.extent) for v in variables if v.extent is not None)
        steps = tuple(stride for stride in strides if stride is not None)
        if demand := binding.add(buffer, start, shape, steps, is_input=buffer is not buffers[0]):
            raise Mismatch(f"the buffer {buffer.name} needs {demand}")
    for condition, message in conditions:
        if substitute(condition, binding.sizes) is not TRUE:
            raise Mismatch(message.removesuffix("."))
    return binding.applied(statement)
