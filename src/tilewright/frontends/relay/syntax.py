"""Relay's syntax tree, with the names that TVM gave it. No pass works on it: it is only converted.

Expressions are compared by identity, so one that is used twice is computed once.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.errors import Error, did_you_mean
from tilewright.runtime.memory import Array


class Place(NamedTuple):
    title: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.title}, line {self.line}, column {self.column}"


class SourceError(Error):
    """An error that already says where in the program it lies."""

    def __init__(self, place: Place | None, message: str) -> None:
        super().__init__(f"{place}: {message}" if place else message)


@dataclass(frozen=True)
class AnySize:
    """A size that is known only at run time."""

    def __repr__(self) -> str:
        return "?"


@dataclass(frozen=True, init=False, repr=False)
class TensorType:
    shape: tuple[int | AnySize, ...]
    dtype: str

    def __init__(self, shape: Iterable[int | AnySize], dtype: Any = "float32") -> None:
        try:
            sizes = tuple(s if isinstance(s, AnySize) else operator.index(s) for s in shape)
        except TypeError:
            raise Error(f"A shape is a tuple of integers and relay.Any(), not {shape!r}.") from None
        if any(isinstance(size, int) and size < 0 for size in sizes):
            raise Error(f"The shape {sizes} has a negative size. Leave one open with relay.Any().")
        vars(self).update(shape=sizes, dtype=dtypes.canonical(dtype))

    @property
    def concrete_shape(self) -> tuple[int, ...]:
        sizes = tuple(size for size in self.shape if isinstance(size, int))
        if len(sizes) < len(self.shape):
            raise Error(f"{self} has an open size, and so no concrete shape.")
        return sizes

    def __repr__(self) -> str:
        sizes = ", ".join(map(str, self.shape))
        return f"Tensor[({sizes}), {self.dtype}]" if self.shape else self.dtype


@dataclass(frozen=True, init=False, repr=False)
class TupleType:
    fields: tuple[Type | None, ...]

    def __init__(self, fields: Iterable[Type | None]) -> None:
        vars(self).update(fields=tuple(fields))

    def __repr__(self) -> str:
        return parenthesised(map(format_type, self.fields))


@dataclass(frozen=True, repr=False)
class FuncType:
    arg_types: tuple[Type | None, ...]
    ret_type: Type | None

    def __repr__(self) -> str:
        return f"fn ({', '.join(map(format_type, self.arg_types))}) -> {format_type(self.ret_type)}"


Type: TypeAlias = TensorType | TupleType | FuncType


def format_type(type_: Type | None) -> str:
    return "_" if type_ is None else repr(type_)


def parenthesised(fields: Iterable[str]) -> str:
    texts = list(fields)
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


class Attributes(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Expr:
    place: Place | None = None
    inferred_type: Type | None = None

    def __post_init__(self) -> None:
        for part in self.parts:
            if not isinstance(part, Expr):
                raise Error(
                    f"Expected a Relay expression, but got {type(part).__name__}. Wrap a number or "
                    "an array in relay.const, and take a field of a tuple as in result[0]."
                )

    @property
    def parts(self) -> tuple[Expr, ...]:
        """The expressions directly inside it, in the order in which they are evaluated."""
        return ()

    @property
    def checked_type(self) -> Type:
        if self.inferred_type is None:
            raise Error("This expression has no type yet. Run relay.transform.InferType on it.")
        return self.inferred_type

    def astext(self, show_meta_data: bool = True) -> str:
        return printer.format_file(self, show_meta_data)

    def __repr__(self) -> str:
        return printer.Printer().format(self)

    def __call__(self, *args: Expr) -> Call:
        return Call(self, args)

    def astype(self, dtype: str) -> Call:
        return Call(Op("cast"), (self,), {"dtype": dtypes.canonical(dtype)})

    def __neg__(self) -> Call:
        return Op("negative")(self)

    def __add__(self, other: Expr) -> Call:
        return Op("add")(self, other)

    def __sub__(self, other: Expr) -> Call:
        return Op("subtract")(self, other)

    def __mul__(self, other: Expr) -> Call:
        return Op("multiply")(self, other)

    def __truediv__(self, other: Expr) -> Call:
        return Op("divide")(self, other)

    def __lt__(self, other: Expr) -> Call:
        return Op("less")(self, other)

    def __le__(self, other: Expr) -> Call:
        return Op("less_equal")(self, other)

    def __gt__(self, other: Expr) -> Call:
        return Op("greater")(self, other)

    def __ge__(self, other: Expr) -> Call:
        return Op("greater_equal")(self, other)

    # Python comes here only when the left side is no expression, which is then refused.
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __add__


@dataclass(repr=False, unsafe_hash=True)
class Op(Expr):
    name: str


@dataclass(repr=False, unsafe_hash=True)
class GlobalVar(Expr):
    name_hint: str


@dataclass(eq=False, repr=False)
class Var(Expr):
    name_hint: str
    type_annotation: Type | None = None

    @property
    def known_type(self) -> Type | None:
        return self.type_annotation or self.inferred_type


@dataclass(eq=False, repr=False)
class Constant(Expr):
    data: Array

    def __post_init__(self) -> None:
        self.data = np.asarray(self.data)
        self.inferred_type = TensorType(self.data.shape, self.data.dtype)


@dataclass(eq=False, repr=False)
class Call(Expr):
    op: Expr
    args: tuple[Expr, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.args, self.attrs = tuple(map(unwrapped, self.args)), Attributes(self.attrs or {})
        super().__post_init__()

    @property
    def parts(self) -> tuple[Expr, ...]:
        return (self.op, *self.args)


@dataclass(eq=False, repr=False)
class Tuple(Expr):
    fields: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self.fields = tuple(map(unwrapped, self.fields))
        super().__post_init__()

    @property
    def parts(self) -> tuple[Expr, ...]:
        return self.fields

    def __getitem__(self, index: int) -> Expr:
        return self.fields[index]

    def __len__(self) -> int:
        return len(self.fields)


@dataclass(eq=False, repr=False)
class TupleGetItem(Expr):
    tuple_value: Expr
    index: int

    def __post_init__(self) -> None:
        self.tuple_value = unwrapped(self.tuple_value)
        super().__post_init__()

    @property
    def parts(self) -> tuple[Expr, ...]:
        return (self.tuple_value,)


@dataclass(eq=False, repr=False)
class Let(Expr):
    var: Var
    value: Expr
    body: Expr

    @property
    def parts(self) -> tuple[Expr, ...]:
        return (self.var, self.value, self.body)


@dataclass(eq=False, repr=False)
class If(Expr):
    cond: Expr
    true_branch: Expr
    false_branch: Expr

    @property
    def parts(self) -> tuple[Expr, ...]:
        return (self.cond, self.true_branch, self.false_branch)


@dataclass(eq=False, repr=False)
class Function(Expr):
    params: list[Var]
    body: Expr
    ret_type: Type | None = None
    type_params: Any = ()
    attrs: Any = None  # such as Primitive=1, none of which changes a result

    def __post_init__(self) -> None:
        self.params, self.body = list(self.params), unwrapped(self.body)
        if not all(isinstance(parameter, Var) for parameter in self.params):
            raise Error("The parameters of a function must come from relay.var.")
        super().__post_init__()

    @property
    def parts(self) -> tuple[Expr, ...]:
        return (*self.params, self.body)


@dataclass(eq=False, repr=False)
class Unsupported(Expr):
    """What can be read but not compiled. Many files hold such functions without calling them."""

    feature: str


@dataclass(frozen=True)
class TupleWrapper:
    """The result of an operator that gives several tensors."""

    tuple_value: Expr
    size: int

    def astuple(self) -> Expr:
        return self.tuple_value

    def astext(self) -> str:
        return self.tuple_value.astext()

    def __getitem__(self, index: int) -> TupleGetItem:
        return TupleGetItem(self.tuple_value, range(self.size)[index])

    def __len__(self) -> int:
        return self.size


def unwrapped(value: Any) -> Expr:
    return value.tuple_value if isinstance(value, TupleWrapper) else value


class IRModule:
    """Global functions by name. The model is the one called "main"."""

    def __init__(self, functions: Mapping[Any, Function] | None = None) -> None:
        self.functions: dict[GlobalVar, Function] = {}
        for name, function in (functions or {}).items():
            self[name] = function

    def __getstate__(self) -> Any:
        """With each expression after its parts, pickling never goes deeper than one of them."""
        ordered = [expr for function in self.functions.values() for expr in post_order(function)]
        return ordered, self.functions

    def __setstate__(self, state: Any) -> None:
        _, self.functions = state

    @classmethod
    def from_expr(cls, expr: Any, functions: Mapping[Any, Function] | None = None) -> IRModule:
        """An expression that is no function becomes one, of its free variables."""
        return cls({**(functions or {}), "main": expr})

    def __getitem__(self, name: str | GlobalVar) -> Function:
        return self.functions[self.get_global_var(name)]

    def __setitem__(self, name: str | GlobalVar, value: Any) -> None:
        (body,) = Tuple((value,)).fields  # which checks it
        function = body if isinstance(body, Function) else Function(free_vars(body), body)
        self.functions[GlobalVar(name) if isinstance(name, str) else name] = function

    def __contains__(self, name: str) -> bool:
        return GlobalVar(name) in self.functions

    def get_global_var(self, name: str | GlobalVar) -> GlobalVar:
        wanted = GlobalVar(name) if isinstance(name, str) else name
        if wanted not in self.functions:
            advice = did_you_mean(wanted.name_hint, (known.name_hint for known in self.functions))
            raise Error(f"The module has no function @{wanted.name_hint}.{advice}")
        return wanted

    def get_global_vars(self) -> list[GlobalVar]:
        return list(self.functions)

    def astext(self, show_meta_data: bool = True) -> str:
        return printer.format_file(self, show_meta_data)

    def __repr__(self) -> str:
        return printer.Printer().format(self)


def post_order(root: Expr) -> Iterator[Expr]:
    """Each expression once, after its parts."""
    seen, pending = set(), [(unwrapped(root), False)]
    while pending:
        expr, is_ready = pending.pop()
        if is_ready:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            pending.append((expr, True))
            pending.extend((part, False) for part in reversed(expr.parts))


def free_vars(expr: Expr) -> list[Var]:
    """In the order of their first use."""
    found, bound = list(post_order(expr)), set[Expr]()
    for binder in found:
        if isinstance(binder, Let | Function):
            bound.update([binder.var] if isinstance(binder, Let) else binder.params)
    return [var for var in found if isinstance(var, Var) and var not in bound]


from tilewright.frontends.relay import printer  # noqa: E402
