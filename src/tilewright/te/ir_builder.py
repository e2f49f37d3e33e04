"""`tir.ir_builder`: writes statements one by one, for `te.extern` and for intrinsics."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.loops import arithmetic, vectors
from tilewright.loops.expr import Expr, Operand, Size, Var
from tilewright.loops.rewrite import substitution
from tilewright.loops.stmt import For, LoopKind, Pragma, Stmt, map_expressions
from tilewright.schedule.stage import ThreadAxis
from tilewright.te.buffers import Buffer, decl_buffer
from tilewright.te.formulas import checked_shape, whole_number
from tilewright.te.script import Script

__all__ = ["create"]

_KINDS = {
    "serial": LoopKind.SERIAL,
    "parallel": LoopKind.PARALLEL,
    "vectorize": LoopKind.VECTOR,
    "unroll": LoopKind.UNROLLED,
}


class Pointer:
    """A buffer that can be assigned to. With a vector type, each of its elements is a vector."""

    def __init__(self, script: Script, buffer: Buffer, lanes: int = 1) -> None:
        self._script, self._buffer, self._lanes = script, buffer, lanes
        self.dtype = buffer.dtype + f"x{lanes}" * (lanes > 1)

    def asobject(self) -> Buffer:
        return self._buffer

    def __getitem__(self, indices: Operand | Sequence[Operand]) -> Expr:
        return self._buffer.vload(self._start(indices), self.dtype)

    def __setitem__(self, indices: Operand | Sequence[Operand], value: Operand) -> None:
        if self._lanes > 1:
            typed = value if isinstance(value, Expr) else arithmetic.cast(value, self._buffer.dtype)
            value = vectors.broadcast(typed, self._lanes)
        self._buffer._store(self._script, self._start(indices), value)

    def _start(self, indices: Any) -> Any:
        if self._lanes == 1:
            return indices
        return (*indices, 0) if isinstance(indices, list | tuple) else indices * self._lanes


class Builder:
    def __init__(self) -> None:
        self._script = Script()

    def emit(self, stmt: Stmt | Expr) -> None:
        """A statement, or a call."""
        if isinstance(stmt, Expr):
            self._script.call(stmt)
        elif isinstance(stmt, Stmt):
            self._script.add(stmt)
        else:
            raise Error(f"Expected a statement, such as ib.get() gives, or a call, not {stmt!r}.")

    def for_range(
        self,
        begin: Operand,
        end: Operand,
        name: str = "i",
        dtype: str = "int32",
        kind: str = "serial",
    ) -> AbstractContextManager[Expr]:
        """The counter never overflows, whatever its `dtype`."""
        if kind not in _KINDS:
            raise Error(f"There is no loop of the kind {kind!r}. Use one of {', '.join(_KINDS)}.")
        return self._script.over(begin, end, _KINDS[kind], name)

    def while_loop(self, condition: Expr) -> AbstractContextManager[None]:
        return self._script.repeat_while(condition)

    def if_scope(self, cond: Operand) -> AbstractContextManager[None]:
        return self._script.when(cond)

    def else_scope(self) -> AbstractContextManager[None]:
        return self._script.otherwise()

    def new_scope(self) -> AbstractContextManager[None]:
        return self._script.nested()

    def allocate(
        self, dtype: str, shape: Any, name: str = "buf", *, scope: str | None = ""
    ) -> Pointer:
        """Uninitialised memory, for the rest of the block."""
        element, lanes = dtypes.with_lanes(dtype)
        shape = checked_shape(shape) + (lanes,) * (lanes > 1)
        array = self._script.allocate(shape, element, name, scope or "global")
        return Pointer(self._script, Buffer(array, scope=scope or ""), lanes)

    def pointer(self, content_type: str, name: str = "ptr") -> Pointer:
        """To memory that nothing provides, so a statement that uses it can only be printed."""
        return self.buffer_ptr(decl_buffer((Var("length"),), content_type, name))

    def buffer_ptr(self, buf: Buffer) -> Pointer:
        if not isinstance(buf, Buffer):
            raise Error(f"buffer_ptr takes one of the buffers in ins and outs, not {buf!r}.")
        return Pointer(self._script, buf)

    def likely(self, expr: Expr) -> Expr:
        return expr

    def let(self, var_name: str, value: Operand) -> Expr:
        """The value as it is now."""
        return self._script.held(value, var_name)

    def scope_attr(self, node: object, attr_key: str, value: Any) -> None:
        """For the rest of the block: "thread_extent" binds an index. Or "pragma_NAME"."""
        if attr_key in ("thread_extent", "virtual_thread") and isinstance(node, ThreadAxis):
            self._script.add(partial(_bound, node, whole_number(value)))
        elif attr_key.startswith("pragma_"):
            self._script.add(partial(Pragma, attr_key.removeprefix("pragma_"), value))
        else:
            raise Error(
                f"The attribute {attr_key!r} is unknown. Use 'thread_extent' on a te.thread_axis, "
                "or a pragma such as 'pragma_import_c'."
            )

    def get(self) -> Stmt:
        if len(self._script._bodies) != 1:
            raise Error("get() must be called once, and outside all of the builder's blocks.")
        return self._script.finish()


def create() -> Builder:
    return Builder()


def statement_of(code: object, owner: str) -> Stmt:
    """What a user's function has returned."""
    if not isinstance(code, Expr | Stmt):
        raise Error(f"The function of {owner} must return ib.get() or a call, not {code!r}.")
    builder = Builder()
    builder.emit(code)
    return builder.get()


def _bound(axis: ThreadAxis, extent: Size, body: Stmt) -> Stmt:
    variable = Var(axis.name, extent)
    return For(variable, axis.kind, map_expressions(body, substitution({axis: variable})))
