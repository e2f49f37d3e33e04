"""Runs through a kernel's loops, and lists the steps that the accelerator must take.

Every address is then a number, so tiles, padding and dependences are found exactly.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, zip_longest

import numpy as np

from tilewright.backend import (
    Allocate,
    Buffer,
    Call,
    Const,
    Error,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    Pragma,
    Stmt,
    Store,
    Var,
    called,
    children,
    evaluate,
    substitute,
)
from tilewright.vta.configuration import SCOPES, Configuration, Memory
from tilewright.vta.environment import ALU, DMA, GEMM, NOTHING, SKIPPED
from tilewright.vta.instructions import IMMEDIATE_BITS, Array, Operation
from tilewright.vta.nests import Grid, Nest
from tilewright.vta.steps import Arithmetic, Places, Product, Step, Tile, Transfer, Window

_MOST_VISITS = 1 << 20
_OPERATIONS = {
    "add": Operation.ADD,
    "sub": Operation.ADD,
    "mul": Operation.MULTIPLY,
    "min": Operation.MIN,
    "max": Operation.MAX,
    "shift_right": Operation.SHIFT,
    "shift_left": Operation.SHIFT,
}
_TRANSFERS = {
    (Memory.INPUTS, "int8"): Memory.INPUTS,
    (Memory.WEIGHTS, "int8"): Memory.WEIGHTS,
    (Memory.ACCUMULATORS, "int32"): Memory.ACCUMULATORS,
    (Memory.ACCUMULATORS, "int8"): Memory.WIDENED,
}
Values = Mapping[Var, int]


class Unroller:
    def __init__(self, configuration: Configuration, outer: Sequence[Allocate]) -> None:
        """`outer` has the allocations on the chip that lie around the statements."""
        self._configuration, self._visits = configuration, 0
        self._tiles = {allocation.buffer: self._tile(allocation) for allocation in outer}
        self.windows: dict[tuple[Buffer, Expr], Window] = {}
        self.has_skipped = False

    def steps(self, statement: Stmt, values: Values, pragma: str = "") -> list[Step]:
        self._visits += 1
        if self._visits > _MOST_VISITS:
            raise Error(f"The kernel has over {_MOST_VISITS:,} steps for VTA. Use larger tiles.")
        nest = Nest.at(statement)
        if call := called(nest.core):
            return list(self._products(nest, values, *call))
        if isinstance(nest.core, Store):
            return list(
                (self._transfers if pragma == DMA else self._arithmetic)(nest, nest.core, values)
            )
        match statement:
            case Pragma(name) if name in SKIPPED:
                self.has_skipped = True
                return []
            case Pragma(name):
                pragma = name
            case Allocate():
                self._tiles[statement.buffer] = self._tile(statement)
            case If(condition, body, otherwise):
                return self.steps(
                    body if evaluate(condition, values) else otherwise, values, pragma
                )
            case For(variable, kind, body):
                positions = range(int(evaluate(statement.extent, {})))
                runs = [self.steps(body, {**values, variable: at}, pragma) for at in positions]
                return (
                    _interleaved(runs)
                    if kind is LoopKind.VIRTUAL
                    else [s for run in runs for s in run]
                )
        return [step for child in children(statement) for step in self.steps(child, values, pragma)]

    def _tile(self, allocation: Allocate) -> Tile:
        buffer, memory = allocation.buffer, SCOPES[allocation.scope]
        if buffer.dtype != memory.dram_type or not isinstance(buffer.length, int):
            raise Error(
                f"{buffer.name} is in {allocation.scope}, so it must be {memory.dram_type} and of "
                f"a constant size, not {buffer.dtype}[{buffer.length}]."
            )
        return Tile(
            buffer.name, memory, -(-buffer.length // self._configuration.entry_elements(memory))
        )

    def _entries(self, element: Load, grid: Grid, memory: Memory) -> Array:
        tile = self._tiles.get(element.buffer)
        if tile is None or tile.memory is not memory:
            scope = next(scope for scope, own in SCOPES.items() if own is memory)
            raise Error(
                f"VTA needs {element.buffer.name} on the chip here. Use set_scope({scope!r})."
            )
        entries, rest = np.divmod(
            grid.values(element.operands[0]), self._configuration.entry_elements(memory)
        )
        if rest.any():
            raise Error(f"{element} starts inside an entry of VTA's buffer. Correct the layout.")
        return entries

    def _places(
        self, grid: Grid, elements: Sequence[Load], memories: Sequence[Memory]
    ) -> Iterator[list[Places]]:
        entries = [
            self._entries(x, grid, memory) for x, memory in zip(elements, memories, strict=False)
        ]
        for box in grid.boxes(*entries):
            yield [Places(self._tiles[x.buffer], own) for x, own in zip(elements, box, strict=True)]

    def _products(
        self, nest: Nest, values: Values, name: str, operands: Sequence[Expr]
    ) -> Iterator[Step]:
        self.has_skipped |= name == NOTHING
        elements = [operand for operand in operands if isinstance(operand, Load)]
        memories = Memory.ACCUMULATORS, Memory.INPUTS, Memory.WEIGHTS
        for totals, *factors in (
            () if name == NOTHING else self._places(nest.grid(values), elements, memories)
        ):
            yield Product(totals, tuple(factors) if name == GEMM else ())

    def _transfers(self, nest: Nest, store: Store, values: Values) -> Iterator[Step]:
        source, tests = _copied(store)
        is_load = store.element.buffer in self._tiles
        near, far = (store.element, source) if is_load else (source, store.element)
        tile = self._tiles.get(near.buffer)
        memory = (
            _TRANSFERS.get((tile.memory, far.dtype))
            if tile and far.buffer not in self._tiles
            else None
        )
        if not tile or memory is None or not (is_load or (memory is Memory.WIDENED and not tests)):
            raise Error(
                f"{DMA} cannot do {store.element} = {store.value}. It loads from DRAM into one of "
                f"{', '.join(SCOPES)}, or stores accumulators as int8, without padding."
            )
        grid = nest.grid(values, (near, far), self._configuration.entry_elements(memory), tests)
        origin, offset = _split(far.operands[0], grid.variables)
        arrays = self._entries(near, grid, tile.memory), grid.values(offset), ~grid.where_all(tests)
        for entries, elements, is_padding in grid.boxes(*arrays):
            window = self._window(
                far.buffer,
                origin,
                elements[~is_padding],
                self._configuration.entry_elements(memory),
            )
            yield Transfer(
                memory if is_load else Memory.OUTPUTS,
                Places(tile, entries),
                window,
                elements,
                is_padding,
            )

    def _window(self, buffer: Buffer, origin: Expr, starts: Array, width: int) -> Window:
        window = self.windows.setdefault((buffer, origin), Window(buffer, origin, 0, 0))
        if starts.size:
            low, high = int(starts.min()), int(starts.max()) + width
            is_new = window.low == window.high
            window.low, window.high = (
                (low, high) if is_new else (min(low, window.low), max(high, window.high))
            )
        return window

    def _arithmetic(self, nest: Nest, store: Store, values: Values) -> Iterator[Step]:
        operation, left, right = _alu_form(store, values)
        elements = [x for x in (store.element, left, right) if isinstance(x, Load)]
        memory = Memory.ACCUMULATORS
        grid = nest.grid(values, elements, self._configuration.entry_elements(memory))
        for result, *operands in self._places(grid, elements, [memory] * 3):
            if left is None:
                yield Product(result)
                operands = [result]
            yield Arithmetic(
                result, operation, operands[0], right if isinstance(right, int) else operands[1]
            )


def _interleaved(threads: Sequence[Sequence[Step]]) -> list[Step]:
    """Virtual threads take turns, each time that one moves on to another queue. So one's transfers
    overlap another's products."""

    def stage(step: Step) -> tuple[bool, bool]:
        memory = step.memory if isinstance(step, Transfer) else None
        return memory in (Memory.INPUTS, Memory.WEIGHTS), memory is Memory.OUTPUTS

    turns = ([list(run) for _, run in groupby(thread, stage)] for thread in threads)
    return [step for turn in zip_longest(*turns, fillvalue=[]) for run in turn for step in run]


def _copied(store: Store) -> tuple[Load, list[Expr]]:
    """What a copy reads, and the tests under which it does not give a zero instead."""
    value, tests = store.value, list[Expr]()
    while not isinstance(value, Load):
        match value:
            case Call(function="cast", operands=(inner,)) if {value.dtype, inner.dtype} == {
                "int8",
                "int32",
            }:
                is_final = value is store.value or value.dtype == "int32"
                if not is_final:  # a narrowing that is widened again is no copy
                    break
                value = inner
            case Call(function="select", operands=(test, inner, Const(value=0))):
                value, tests = inner, [*tests, test]
            case Call(function="select", operands=(test, Const(value=0), inner)):
                value, tests = inner, [*tests, ~test]
            case _:
                break
    if not isinstance(value, Load):
        raise Error(
            f"{DMA} takes a copy, which may pad with zeros, not {store.element} = {store.value}."
        )
    return value, tests


def _split(position: Expr, known: Mapping[Var, object]) -> tuple[Expr, Expr]:
    """The part that only the host's loops and sizes move, and the rest."""
    origin = substitute(position, {v: 0 for v in position.variables if v in known})
    origin -= substitute(origin, dict.fromkeys(origin.variables, 0))
    return origin, position - origin


def _alu_form(store: Store, values: Values) -> tuple[Operation, Load | None, Load | int]:
    """The operation and its operands. None stands for zero."""

    def immediate(value: Expr, function: str = "add") -> int:
        number = int(evaluate(value, values))
        if function.startswith("shift"):  # any other amount shifts every bit out
            number = number if 0 <= number < 32 else 32
        number *= -1 if function in ("sub", "shift_left") else 1
        if not -(limit := 1 << IMMEDIATE_BITS - 1) <= number < limit:
            raise Error(f"VTA's ALU takes constants from {-limit} to {limit - 1}, not {number}.")
        return number

    def is_number(value: Expr) -> bool:
        return not value.buffers and value.variables <= values.keys()

    match store.value:
        case Load() as source:
            return Operation.ADD, source, 0
        case value if is_number(value):
            return Operation.ADD, None, immediate(value)
        case Call(function=function, operands=(left, right)) if function in _OPERATIONS:
            commutes = not function.startswith(("sub", "shift"))
            left, right = (right, left) if commutes and is_number(left) else (left, right)
            if isinstance(left, Load) and is_number(right):
                return _OPERATIONS[function], left, immediate(right, function)
            if (
                isinstance(left, Load)
                and isinstance(right, Load)
                and (commutes or function == "shift_right")
            ):
                return _OPERATIONS[function], left, right
    raise Error(
        f"{ALU} takes one add, multiply, min, max, shift or copy on int32, not {store.element} = "
        f"{store.value}. Give each operation a stage of its own."
    )
