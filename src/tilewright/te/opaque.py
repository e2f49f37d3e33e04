"""`te.extern`, and the functions in Python that its code may call."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.loops import index
from tilewright.loops.expr import Expr, Load
from tilewright.loops.rewrite import substitute
from tilewright.loops.stmt import Stmt
from tilewright.runtime.callbacks import FUNCTIONS
from tilewright.te.buffers import Binding, Buffer, decl_buffer
from tilewright.te.formulas import checked_shape
from tilewright.te.ir_builder import statement_of
from tilewright.te.kernels import checked_tensors
from tilewright.te.routines import attach_routine, made_safe
from tilewright.tensors.tensor import Tensor


def extern(
    shape: Any,
    inputs: Sequence[Tensor],
    fcompute: Callable[[list[Buffer], list[Buffer]], Stmt | Expr],
    name: str = "extern",
    dtype: Any = None,
    in_buffers: Buffer | Sequence[Buffer] | None = None,
    out_buffers: Buffer | Sequence[Buffer] | None = None,
) -> Any:
    """The tensor that the statement or call `fcompute(ins, outs)` fills, given a buffer for each.

    A list of shapes gives a tuple of tensors. The default type is that of the inputs.
    """
    inputs = checked_tensors(inputs)
    is_several = isinstance(shape, list | tuple) and shape and isinstance(shape[0], list | tuple)
    shapes = list(map(checked_shape, shape if is_several else [shape]))
    outputs = [
        Tensor(f"{name}.v{number}" if shapes[1:] else name, *each)
        for number, each in enumerate(
            zip(shapes, _types(name, dtype, inputs, out_buffers, len(shapes)), strict=True)
        )
    ]
    ins, outs = _buffers(name, in_buffers, inputs), _buffers(name, out_buffers, outputs)
    binding = Binding()
    for buffer, tensor in zip([*ins, *outs], [*inputs, *outputs], strict=True):
        start = Load(tensor, (index.of(0),) * tensor.ndim)
        if demand := binding.add(buffer, start, tensor.shape, tensor.strides, tensor in inputs):
            raise Error(f"In {name}, {tensor} does not fit its buffer, which needs {demand}.")
    read, written = ([buffer._array for buffer in buffers] for buffers in (ins, outs))
    statement, conditions = made_safe(statement_of(fcompute(ins, outs), name), name, read, written)
    conditions = [(substitute(test, binding.sizes), message) for test, message in conditions]
    attach_routine(binding.applied(statement), outputs, conditions)
    return tuple(outputs) if outputs[1:] else outputs[0]


def _types(name: str, dtype: Any, inputs: Sequence[Tensor], buffers: Any, count: int) -> list[str]:
    if dtype is None and buffers is not None:
        dtype = [b.dtype for b in buffers] if isinstance(buffers, Sequence) else buffers.dtype
    if dtype is None:
        if len(found := {tensor.dtype for tensor in inputs}) != 1:
            raise Error(f"The inputs of {name} have no common type. Give dtype=.")
        dtype = found.pop()
    types = dtype if isinstance(dtype, list | tuple) else [dtype] * count
    if len(types) != count:
        raise Error(f"{name} has {count} shapes, but {len(types)} types.")
    return list(map(dtypes.canonical, types))


def _buffers(
    name: str, given: Buffer | Sequence[Buffer] | None, tensors: Sequence[Tensor]
) -> list[Buffer]:
    if given is None:
        return [decl_buffer(tensor.shape, tensor.dtype, tensor.name) for tensor in tensors]
    buffers = list(given) if isinstance(given, Sequence) else [given]
    if len(buffers) != len(tensors) or not all(isinstance(each, Buffer) for each in buffers):
        raise Error(f"{name} needs one tir.decl_buffer for each of {list(tensors)}.")
    return buffers


def register_func(name: str, function: Callable[..., object] | None = None) -> Any:
    """Lets `tir.call_packed` call a function by this name. It gets buffers as NumPy arrays.

    Without the function, this is a decorator.
    """
    if not isinstance(name, str):
        raise Error("register_func takes a name, as in @te.register_func('my.function').")
    if function is None:
        return lambda function: register_func(name, function)
    FUNCTIONS[name] = function
    return function
