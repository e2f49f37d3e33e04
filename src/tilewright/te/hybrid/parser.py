"""Compiles a hybrid script by walking its syntax tree.

What is known when compiling, such as shapes and captured constants, is evaluated as Python. A name
that is assigned once stands for its value, and any other is a variable in the kernel.
"""

import ast
import inspect
import textwrap
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import INDEX
from tilewright.errors import Error, did_you_mean
from tilewright.locks import cached_property
from tilewright.loops import arithmetic, index
from tilewright.loops.builder import Array
from tilewright.loops.expr import Buffer, Const, Expr, Load
from tilewright.loops.stmt import Allocate, Block, If, LoopKind, Stmt, map_children, redirected
from tilewright.schedule.stage import MOST_UNROLLED
from tilewright.te.formulas import whole_number
from tilewright.te.hybrid.functions import FUNCTIONS, OPERATORS
from tilewright.te.kernels import thread_axis
from tilewright.te.routines import attach_routine, made_safe
from tilewright.te.script import Script, element_of
from tilewright.tensors.tensor import Tensor

_LOOPS = {
    "range": LoopKind.SERIAL,
    "unroll": LoopKind.UNROLLED,
    "parallel": LoopKind.PARALLEL,
    "vectorize": LoopKind.VECTOR,
}
_SHORT_SUM = 64
_MOST_EXPANDED_STATEMENTS = 16 * MOST_UNROLLED


class HybridScript:
    def __init__(self, function: FunctionType) -> None:
        self.function = function

    @cached_property
    def tree(self) -> ast.FunctionDef:
        """With the lines numbered as in its file."""
        try:
            lines, first = inspect.getsourcelines(self.function)
            # Under an `if`, since a comment or a string may be indented less than the function.
            is_indented = lines[0][0].isspace()
            (top,) = ast.parse("if True:\n" * is_indented + "".join(lines)).body
        except (OSError, SyntaxError, ValueError):
            top, first, is_indented = ast.Pass(), 1, False
        tree = top.body[0] if isinstance(top, ast.If) else top
        if not isinstance(tree, ast.FunctionDef):
            raise Error(
                f"The source of {self.function.__name__} is not to be found. Write a hybrid script "
                "with def, in a file."
            )
        return ast.increment_lineno(tree, first - 1 - is_indented)


class _Located(Error):
    """It names its line already."""


@dataclass(frozen=True, eq=False)
class _Variable:
    cell: Load
    depth: int  # how many loops lie around it


@dataclass(frozen=True, eq=False)
class _Counter:
    value: Any


def compiled(source: HybridScript, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    name, script = source.function.__name__, Script()
    returned = _Parser(source, script, Counter()).run(arguments, keywords)
    arrays = returned if isinstance(returned, list | tuple) else [returned]
    if (
        not arrays
        or len(set(map(id, arrays))) < len(arrays)
        or not all(isinstance(a, Array) for a in arrays)
    ):
        raise Error(f"{script.line or name} must return arrays from output_tensor, each once.")
    outputs = {
        array: Tensor(f"{name}.v{number}" if arrays[1:] else name, array.shape, array.dtype)
        for number, array in enumerate(arrays)
    }
    statement, requirements = made_safe(script.finish(), name, (), (), script.lines)
    statement = redirected(_without_allocations(statement, outputs), outputs)
    attach_routine(statement, tensors := list(outputs.values()), requirements)
    return tuple(tensors) if isinstance(returned, list | tuple) else tensors[0]


def _without_allocations(statement: Stmt, outputs: Mapping[Buffer, Tensor]) -> Stmt:
    if isinstance(statement, Allocate | Block | If):
        statement = map_children(statement, lambda child: _without_allocations(child, outputs))
    return (
        statement.body
        if isinstance(statement, Allocate) and statement.buffer in outputs
        else statement
    )


class _Parser:
    """For one call of one script. The scripts that it calls are written out in place."""

    def __init__(self, source: HybridScript, script: Script, work: Counter[str]) -> None:
        self._source, self._script, self._work = source, script, work
        self._function = function = source.function
        self._captured = ChainMap(_closure_of(function), function.__globals__)
        self._names: ChainMap[str, Any] = ChainMap()
        stored = (node for node in ast.walk(source.tree) if isinstance(node, ast.Name))
        self._assignments = Counter(node.id for node in stored if isinstance(node.ctx, ast.Store))
        self._array_name = "array"

    def run(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        try:
            given = inspect.signature(self._function).bind(*arguments, **keywords)
        except TypeError as error:
            raise Error(f"The arguments do not fit {self._function.__name__}: {error}.") from None
        given.apply_defaults()
        for name, value in given.arguments.items():
            self._assignments[name] += 1
            self._declare(name, value)
        *body, last = self._source.tree.body
        for statement in body:
            self._statement(statement)
        with self._at(last):
            if not isinstance(last, ast.Return) or last.value is None:
                raise Error("a script must end by returning its results.")
            return self._value(last.value)

    @contextmanager
    def _at(self, node: ast.stmt) -> Iterator[None]:
        file = Path(self._function.__code__.co_filename).name
        line = self._script.line = f"Line {node.lineno} of {file}, in {self._function.__name__},"
        try:
            yield
        except _Located:
            raise
        except (
            Error,
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            text = textwrap.shorten(ast.unparse(node).splitlines()[0], 100)
            reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}."
            raise _Located(f"{line.removesuffix(',')}: {reason}\n    {text}") from None

    def _block(self, statements: Sequence[ast.stmt], **names: Any) -> None:
        self._names = self._names.new_child(names)
        for statement in statements:
            self._statement(statement)
        self._names = self._names.parents

    def _statement(self, node: ast.stmt) -> None:
        with self._at(node):
            self._work["statements"] += 1
            if self._work["statements"] > _MOST_EXPANDED_STATEMENTS:
                raise Error(
                    f"it expands to over {_MOST_EXPANDED_STATEMENTS:,} statements. Use range."
                )
            match node:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._array_name = target.id if isinstance(target, ast.Name) else "array"
                    self._assign(target, self._value(value))
                case ast.AugAssign(ast.Name(name) as target, ast.Add(), value) if self._is_long_sum(
                    name
                ):
                    self._assign(target, self._value(target) + self._value(value))
                case ast.AugAssign(target, operator, value):
                    self._assign(
                        target, OPERATORS[type(operator)](self._value(target), self._value(value))
                    )
                case ast.For(ast.Name(name), ast.Call() as loop, body, []):
                    self._loop(name, loop, body)
                case ast.While(test, body, []):
                    self._while(test, body)
                case ast.If():
                    self._branch(node)
                case ast.Assert(test, message):
                    words = ast.unparse(test) if message is None else self._value(message)
                    self._assert(self._value(test), f"an assertion has failed: {words}")
                case ast.Pass() | ast.Expr(ast.Constant()):
                    pass
                case ast.Return():
                    raise Error("only the last statement may return, outside all blocks.")
                case _:
                    raise Error("a script cannot have this kind of statement.")

    def _is_long_sum(self, name: str) -> bool:
        """Then each step waits for the last, which a plain addition does more briefly than FMA."""
        if not isinstance(variable := self._names.get(name), _Variable):
            return False
        return index.of(index.product(self._script.extents[variable.depth :])).high > _SHORT_SUM

    def _assert(self, test: Any, words: str) -> None:
        if not isinstance(test, Expr) and not test and len(self._names.maps) == 1:
            raise Error(words)
        self._script.check(
            test if isinstance(test, Expr) else bool(test), f"{self._script.line[:-1]}: {words}"
        )

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Tuple(targets):
                held = [self._script.held(x, "part") if isinstance(x, Expr) else x for x in value]
                for pair in zip(targets, held, strict=True):
                    self._assign(*pair)
            case ast.Subscript():
                if not isinstance(element := self._value(target), Load) or not isinstance(
                    self._value(target.value), Buffer
                ):
                    raise Error("only an array's elements can be assigned.")
                self._script.store(element, value)
            case ast.Name(name) if name not in self._names:
                self._declare(name, value)
            case ast.Name(name) if isinstance(variable := self._names[name], _Variable):
                dtype = arithmetic.expression(value).dtype
                if "float" in dtype and "float" not in variable.cell.dtype:
                    raise Error(
                        f"{name} is an integer, and cannot take a float. Start it as 0.0, say."
                    )
                self._script.store(variable.cell, value)
            case _:
                raise Error(f"{ast.unparse(target)} cannot be assigned. Use a new name.")

    def _declare(self, name: str, value: Any) -> None:
        if isinstance(value, np.generic):
            value = value.item()
        if not isinstance(value, Expr | int | float):
            self._names[name] = value
        elif self._assignments[name] == 1:
            self._names[name] = self._script.held(value, name) if isinstance(value, Expr) else value
        else:
            dtype = arithmetic.expression(value).dtype
            if dtype == INDEX:
                dtype = "int32" if not isinstance(value, Expr) and abs(value) < 2**31 else "int64"
            self._script.store(cell := self._script.array((), dtype, name)[()], value)
            self._names[name] = _Variable(cell, len(self._script.extents))

    def _loop(self, name: str, call: ast.Call, body: Sequence[ast.stmt]) -> None:
        function, ends = _name_of(call.func), list(map(self._value, call.args))
        if function == "const_range":
            ends = list(map(whole_number, ends))
            if not all(isinstance(end, int) for end in ends):
                raise Error("const_range needs constants. Use range.")
            for number in range(*ends):
                self._block(body, **{name: _Counter(number)})
            return
        if function == "bind":
            kind, ends = thread_axis(ends[0]).kind, ends[1:]
        elif function in _LOOPS:
            kind = _LOOPS[function]
        else:
            raise Error(f"a loop runs over one of {', '.join(_LOOPS)}, const_range and bind.")
        start, stop, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
        if not isinstance(step, int) or step == 0 or len(ends) > 3:
            raise Error("a loop takes a start, a stop and a constant step that is not 0.")
        with self._script.over(start, stop, kind, name, step) as position:
            self._block(body, **{name: _Counter(position)})

    def _while(self, test: ast.expr, body: Sequence[ast.stmt]) -> None:
        if self._calls_script(test):
            raise Error(
                "the condition of a loop cannot call a script. Keep its result in a variable."
            )
        with self._script.repeat_while(self._value(test)):
            self._block(body)

    def _branch(self, node: ast.If) -> None:
        test = self._value(node.test)
        if _is_known(test):
            self._block(node.body if test else node.orelse)
            return
        with self._script.when(test):
            self._block(node.body)
        if node.orelse:
            with self._script.otherwise():
                self._block(node.orelse)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._named(name)
            case ast.Tuple(parts) | ast.List(parts):
                return tuple(map(self._value, parts))
            case ast.Attribute(owner, name):
                array = self._value(owner)
                return len(array.shape) if name == "ndim" else getattr(array, name)
            case ast.Subscript(owner, position) if not isinstance(position, ast.Slice):
                return _indexed(self._value(owner), self._value(position))
            case ast.UnaryOp(operator, operand):
                return OPERATORS[type(operator)](self._value(operand))
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                operands = self._value(left), self._value(right)
                if any(isinstance(operand, Buffer) for operand in operands):
                    raise Error(
                        "a script computes on elements, as in a[i], and not on whole arrays."
                    )
                return OPERATORS[type(operator)](*operands)
            case ast.Compare(left, [operator], [right]) if type(operator) in OPERATORS:
                return OPERATORS[type(operator)](self._value(left), self._value(right))
            case ast.Compare(left, [_, _, *_] as operators, others):
                pairs = zip([left, *others], operators, others, strict=False)
                return self._value(
                    ast.BoolOp(ast.And(), [ast.Compare(a, [o], [b]) for a, o, b in pairs])
                )
            case ast.BoolOp(operator, [first, *others]):
                rest = ast.BoolOp(operator, others) if others[1:] else others[0]
                return self._connected(self._value(first), isinstance(operator, ast.And), rest)
            case ast.IfExp(test, first, second):
                if _is_known(condition := self._value(test)):
                    return self._value(first if condition else second)
                return arithmetic.select(condition, *map(self._conditional_value, (first, second)))
            case ast.Call():
                return self._called(node)
        raise Error(f"a script cannot have the expression `{ast.unparse(node)}`.")

    def _conditional_value(self, node: ast.expr) -> Any:
        if self._calls_script(node):
            raise Error("a script that is called only under a condition needs an `if` statement.")
        return self._value(node)

    def _connected(self, first: Any, is_and: bool, rest: ast.expr) -> Any:
        """As in Python, the rest reads memory only if it decides the result."""
        if _is_known(first):
            return self._value(rest) if bool(first) == is_and else first
        second = arithmetic.cast(self._conditional_value(rest), dtypes.BOOL)
        if second.is_movable:
            return (arithmetic.all_of if is_and else arithmetic.any_of)([first, second])
        return arithmetic.select(first, *((second, False) if is_and else (True, second)))

    def _named(self, name: str) -> Any:
        if name in self._names:
            found = self._names[name]
            if isinstance(found, _Variable):
                return found.cell
            return found.value if isinstance(found, _Counter) else found
        if name in self._assignments:
            raise Error(
                f"{name} has no value here. A name lives in the block that first assigns it."
            )
        if name not in self._captured:
            raise Error(f"{name} is not defined.{did_you_mean(name, [*self._names, *FUNCTIONS])}")
        return self._captured[name]

    def _calls_script(self, node: ast.expr) -> bool:
        calls = (part for part in ast.walk(node) if isinstance(part, ast.Call))
        return any(isinstance(self._callee(call), HybridScript) for call in calls)

    def _callee(self, node: ast.Call) -> Any:
        """Only if it is a script does it matter what the name stands for in Python."""
        with suppress(Error, AttributeError):
            if isinstance(node.func, ast.Name | ast.Attribute):
                return self._value(node.func)
        return None

    def _called(self, node: ast.Call) -> Any:
        name, array_name = _name_of(node.func), self._array_name
        arguments = list(map(self._value, node.args))
        keywords = {str(keyword.arg): self._value(keyword.value) for keyword in node.keywords}
        if isinstance(callee := self._callee(node), HybridScript):
            line = self._script.line
            result = _Parser(callee, self._script, self._work).run(arguments, keywords)
            self._script.line = line
            return result

        def allocate(shape: Any, dtype: str = "float32", scope: str = "global") -> Array:
            return self._script.allocate(shape, dtypes.canonical(dtype), array_name, scope)

        functions: dict[str, Callable[..., Any]] = {"allocate": allocate, "output_tensor": allocate}
        if (function := (FUNCTIONS | functions).get(name)) is None:
            advice = did_you_mean(name, FUNCTIONS | functions) or " Make that a hybrid script too."
            raise Error(f"a script cannot call {name}.{advice}")
        return function(*arguments, **keywords)


def _is_known(value: Any) -> bool:
    """Whether it is known when compiling."""
    return not isinstance(value, Expr) or isinstance(value, Const)


def _name_of(function: ast.expr) -> str:
    """`math.sqrt` and `sqrt` are the same."""
    return function.attr if isinstance(function, ast.Attribute) else ast.unparse(function)


def _indexed(owner: Any, position: Any) -> Any:
    if isinstance(owner, Buffer):
        return element_of(owner, position)
    if isinstance(position, tuple) and isinstance(owner, list | tuple):  # as TVM's scripts may
        return reduce(_indexed, position, owner)
    if not _is_known(position):
        raise Error("a list takes only a constant index. Use const_range, or pass a tensor.")
    return owner[position.value if isinstance(position, Const) else position]


def _closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has not been assigned yet
            values[name] = cell.cell_contents
    return values
