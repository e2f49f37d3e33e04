"""`tir.Buffer`: an array as hand-written code sees it, wherever its elements turn out to lie."""

from collections.abc import Sequence
from typing import Any

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.loops import arithmetic, calls, expr, index, vectors
from tilewright.loops.builder import Array
from tilewright.loops.expr import Call, Expr, Load, Operand, Shape, Size, Var
from tilewright.loops.rewrite import rewriter, substitute, substitution
from tilewright.loops.stmt import Stmt, map_expressions, with_sizes
from tilewright.te.formulas import checked_shape
from tilewright.te.script import Flat, Script, at_offset, element_of


class Buffer:
    """`data` points to its first element, so `elem_offset` is always 0."""

    elem_offset = 0

    def __init__(
        self, array: Array, has_strides: bool = False, scope: str = "", offset_factor: int = 0
    ) -> None:
        self.name, self.shape, self.dtype = array.name, array.shape, array.dtype
        self.strides = array.strides
        self.offset_factor, self._scope = offset_factor, scope
        self._array, self._flat, self._has_strides = array, Flat(array), has_strides

    def scope(self) -> str:
        return self._scope or "global"

    @property
    def data(self) -> Expr:
        return self.access_ptr("rw")

    def access_ptr(
        self, access_mask: str | int, ptr_type: str = "handle", *, offset: Operand = 0
    ) -> Expr:
        """A pointer, `offset` elements in. The mask is "r", "w" or "rw"."""
        if access_mask not in ("r", "w", "rw", "wr", 1, 2, 3):
            raise Error(f"The access mask {access_mask!r} is unknown. Use 'r', 'w' or 'rw'.")
        return calls.pointer(element_of(self._flat, offset), access_mask not in ("r", 1))

    def vload(self, begin: Operand | Sequence[Operand], dtype: str | None = None) -> Expr:
        """The element at `begin` or, with a type such as "float32x8", the vector from there."""
        element, lanes = dtypes.with_lanes(dtype or self.dtype)
        if element != self.dtype:
            raise Error(f"{self.name} holds {self.dtype}, not {element}. Convert what is loaded.")
        return self._element(begin, lanes)

    def vstore(self, begin: Operand | Sequence[Operand], value: Operand) -> Stmt:
        """A statement, for `emit`."""
        script = Script()
        self._store(script, begin, value)
        return script.finish()

    def __getitem__(self, indices: Operand | Sequence[Operand]) -> Expr:
        return self._element(indices, 1)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"

    def _element(self, begin: Operand | Sequence[Operand], lanes: int) -> Load:
        """One index on several axes, or on none, is flat. A vector runs on into the next rows."""
        indices = begin if isinstance(begin, list | tuple) else (begin,)
        is_flat = len(indices) == 1 != len(self.shape)
        element = element_of(self._flat if is_flat else self._array, indices)
        if lanes == 1:
            return element
        start = element.buffer.offset(element.operands)
        return Load(self._flat, (start + vectors.lane_variable(lanes),))

    def _store(self, script: Script, begin: Operand | Sequence[Operand], value: Operand) -> None:
        own = arithmetic.expression(value)
        adapts = own.dtype == dtypes.INDEX or (isinstance(value, float) and "float" in self.dtype)
        if own.dtype != self.dtype and not adapts:
            raise Error(f"{self.name} holds {self.dtype}, but {value} is {own.dtype}. Use astype.")
        script.store(self._element(begin, vectors.lanes_of(own)), value)

    def _whole(self) -> Expr:
        return calls.array(element_of(self._flat, 0), self.shape, self.strides, is_writable=True)


def decl_buffer(
    shape: Any,
    dtype: Any = None,
    name: str = "buffer",
    data: None = None,
    strides: Sequence[Size] | None = None,
    elem_offset: None = None,
    scope: str = "",
    data_alignment: int = -1,
    offset_factor: int = 0,
) -> Buffer:
    """What an intrinsic or `te.extern` asks of an operand. Without `strides`, it must be dense.

    A stride may be a `te.var`, which takes its value where the buffer is used. `data_alignment` is
    TVM's, and promises nothing here.
    """
    sizes = checked_shape(shape)
    if data is not None or elem_offset is not None:
        raise Error(f"Leave out data and elem_offset, and use {name}.data or {name}.access_ptr.")
    if strides and len(strides) != len(sizes):
        raise Error(f"{name} has {len(sizes)} axes, but {len(strides)} strides.")
    own = checked_shape(strides) if strides else None
    array = Array(name, sizes, dtypes.canonical(dtype or "float32"), own)
    return Buffer(array, bool(strides), scope, offset_factor)


class Binding:
    """Finds the values of declared buffers' variables, and puts real memory in their place."""

    def __init__(self) -> None:
        self.sizes: dict[Var, Size] = {}
        self._starts: dict[expr.Buffer, Load] = {}
        self._inputs: set[expr.Buffer] = set()

    def add(
        self, buffer: Buffer, start: Load, shape: Shape, strides: Shape, is_input: bool
    ) -> str | None:
        """Gives what the buffer demands in vain, if anything."""
        if start.dtype != buffer.dtype or len(shape) != len(buffer.shape):
            return f"the type {buffer.dtype} and {len(buffer.shape)} axes"
        if not all(map(self._unify, buffer.shape, shape)):
            return f"the shape {list(buffer.shape)}, not {list(shape)}"
        wanted = buffer.strides if buffer._has_strides else index.dense_strides(shape)
        for own, given, size in zip(wanted, strides, shape, strict=True):
            fits = (
                self._unify(own, given) if buffer._has_strides else index.of(own) is index.of(given)
            )
            if not fits and size != 1:
                advice = "Declare strides=, with a te.var for each that varies"
                return f"the strides {list(wanted)}, not {list(strides)}. {advice}"
        offset = start.buffer.offset(start.operands)
        if buffer.offset_factor > 1 and not index.divides(buffer.offset_factor, offset):
            return f"to start at a multiple of {buffer.offset_factor}, not at {offset}"
        self._starts[buffer._array] = start
        if is_input:
            self._inputs.add(start.buffer)
        return None

    def _unify(self, declared: Size, given: Size) -> bool:
        if isinstance(declared, Var):
            self.sizes.setdefault(declared, given)
        return substitute(index.of(declared), self.sizes) is index.of(given)

    def applied(self, statement: Stmt) -> Stmt:
        rename = substitution(self.sizes)

        def bind(value: Expr) -> Expr:
            match value:
                case Load(buffer=buffer) if buffer in self._starts:
                    strides = (rename(index.of(stride)) for stride in buffer.strides)
                    return at_offset(
                        self._starts[buffer],
                        index.total(map(index.multiply, value.operands, strides)),
                    )
                case Call(function=calls.POINTER | calls.ARRAY) if (
                    calls.start_of(value).buffer in self._inputs
                ):
                    return Call(f"const_{value.function}", value.operands, value.dtype)
            return value

        return map_expressions(
            with_sizes(statement, self.sizes), rewriter(bind, lambda value: value.buffers)
        )
