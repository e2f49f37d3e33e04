"""`tw.custom_operator`: a function of `te` tensors, as an operator of ONNX models."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

from tilewright import dtypes
from tilewright.dtypes import BOOL, INDEX
from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.graph.ir import Node
from tilewright.loops import arithmetic, calls, index
from tilewright.loops.expr import Call, Const, Expr, Load, Size
from tilewright.loops.rewrite import load_rewriter, subexpressions
from tilewright.loops.walks import Walk, each, walked
from tilewright.loops.words import bits_of
from tilewright.operators import custom, movement
from tilewright.operators.custom import CustomOperator, Step
from tilewright.operators.operator import Attributes, Kind
from tilewright.plugins import CUSTOM_OPERATORS
from tilewright.schedule.bounds import requirements_of
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage
from tilewright.te.templates import Knobs
from tilewright.tensors.broadcasting import broadcast_indices, broadcast_shapes
from tilewright.tensors.tensor import (
    Routine,
    Tensor,
    compute,
    in_dependency_order,
    members_of,
    placeholder,
    size_variables,
)

_MOST_FUSED_STEPS = 256


def checked_name(domain: str, op_type: str) -> str:
    if not (
        isinstance(domain, str) and isinstance(op_type, str) and re.fullmatch(r"[^.]+", op_type)
    ):
        raise Error("An operator needs an ONNX domain and a type, as in ('example', 'Peak').")
    return f"{'' if domain == 'ai.onnx' else domain}.{op_type}"


def register_operator(name: str, function: Callable[..., Any]) -> CustomOperator:
    if not callable(function):
        raise Error(f"The operator {name} must be a function, not {type(function).__name__}.")

    def convert(build: Builder, *inputs: Node | None, **attributes: Any) -> list[Node]:
        return _converted(operator, build, inputs, attributes)

    write = partial(_written, function)
    operator = CUSTOM_OPERATORS[name] = CustomOperator(
        name,
        Kind.ANCHOR,
        partial(_stand_in, write),
        function=function,
        convert=convert,
        write=write,
    )
    return operator


def _called(
    function: Callable[..., Any], inputs: Sequence[Tensor], attributes: Attributes, knobs: Knobs
) -> Schedule:
    """`attributes` has the `keywords`, and the positions of the inputs that are `absent`."""
    arguments: list[Tensor | None] = list(inputs)
    for position in attributes["absent"]:
        arguments.insert(position, None)
    signature = inspect.signature(function)
    keywords = dict(attributes["keywords"]) | (
        {"knob": knobs} if "knob" in signature.parameters else {}
    )
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise Error(f"its inputs or attributes do not fit its function: {error}") from None
    given = function(*arguments, **keywords)
    match given:
        case Schedule():
            schedule = given
        case (Schedule() as schedule, [*listed]):  # as a template gives them
            schedule.outputs = [tensor for tensor in listed if tensor not in inputs]
        case _:
            results = list(given) if isinstance(given, list | tuple) else [given]
            if not results or not all(isinstance(result, Tensor) for result in results):
                raise Error(f"its function must return tensors or a schedule, not {given!r}")
            schedule = Schedule(results)
    return schedule


def _written(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    attributes: Attributes,
    settings: Mapping[str, Any],
) -> tuple[Schedule, Mapping[str, Sequence[Any]]]:
    schedule = _called(function, inputs, attributes, knobs := Knobs(settings))
    if len(schedule.outputs) > 1:
        schedule.outputs = [packed := _side_by_side(schedule.outputs)]
        schedule.stages.append(Stage(packed.op))
    return schedule, knobs.offered


def _stand_in(write: Callable[..., Any], *inputs: Tensor, **attributes: Any) -> Tensor:
    (written,) = write([placeholder(x.shape, x.dtype) for x in inputs], attributes, {})[0].outputs
    result = Tensor("custom", written.shape, written.dtype)
    Routine(result, inputs=inputs).attach()
    return result


def _converted(
    operator: CustomOperator,
    build: Builder,
    operands: Sequence[Node | None],
    keywords: Mapping[str, Any],
) -> list[Node]:
    for key, value in keywords.items():
        if not all(
            isinstance(part, int | float | str)
            for part in (value if isinstance(value, tuple) else [value])
        ):
            raise Error(f"its attribute {key!r} must be numbers or text. Make a tensor an input")
    nodes = [node for node in operands if node is not None]
    absent = tuple(position for position, node in enumerate(operands) if node is None)
    attributes = {"keywords": tuple(sorted(keywords.items())), "absent": absent}
    inputs = [placeholder(node.shape, node.dtype, f"input{n}") for n, node in enumerate(nodes)]
    schedule = _called(operator.function, inputs, attributes, knobs := Knobs({}))
    results = schedule.outputs
    _check_sources(schedule, inputs)
    for condition, message in requirements_of(results):
        build.require(condition, f"other sizes. {message.removesuffix('.')}")
    for size in (size for result in results for size in result.shape):
        build.require(
            index.of(size) >= 0, f"its result's size, {build.text(size)}, to be at least 0"
        )
    is_free = not knobs.offered and all(stage.is_untouched for stage in schedule.stages)
    formulas = [_as_elementwise(result, inputs) for result in results] if is_free else [None]
    if all(formulas):
        return [
            build(custom.formula, *(nodes[number] for number in used), steps=steps)
            for used, steps in filter(None, formulas)
        ]
    node = build(operator, *nodes, **attributes)
    return [node] if len(results) == 1 else _taken_apart(node, results, build)


def _check_sources(schedule: Schedule, inputs: Sequence[Tensor]) -> None:
    tensors = in_dependency_order(schedule.outputs)
    known = {*inputs, *(state for tensor in tensors for state in getattr(tensor.op, "states", ()))}
    if strays := [tensor for tensor in tensors if tensor.is_placeholder and tensor not in known]:
        raise Error(f"its function reads {strays[0]}, which is none of its inputs")
    if sizes := set(size_variables(tensors)).difference(size_variables(inputs)):
        raise Error(f"its function uses the size {sizes.pop()}, which none of its inputs has")


def _as_elementwise(
    result: Tensor, inputs: Sequence[Tensor]
) -> tuple[list[int], tuple[Step, ...]] | None:
    """Which inputs it reads, and its steps, if each element needs only those at its own place."""
    ops = [tensor.op for tensor in in_dependency_order([result]) if not tensor.is_placeholder]
    if not ops or any(op.body is None or op.reducer for op in ops):
        return None

    def expand(load: Load) -> Expr:
        tensor = load.buffer
        if not isinstance(tensor, Tensor) or tensor.is_placeholder:
            return load
        value = members_of(tensor.op.at(load.operands))[tensor.op.outputs.index(tensor)]
        return arithmetic.cast(value, tensor.dtype)

    place = [axis if axis.size != 1 else index.of(0) for axis in result.op.axis]
    body = load_rewriter(expand, repeats=True)(result[place])
    own = {x[broadcast_indices(x.shape, place)]: x for x in inputs if x.ndim <= result.ndim}
    used = [inputs.index(own[part]) for part in subexpressions(body) if part in own]
    steps: dict[Expr, Step] = {}

    def walk(value: Expr) -> Walk[bool]:
        if value in steps:
            return True
        if value in own:
            steps[value] = "input", used.index(inputs.index(own[value]))
        elif isinstance(value, Const) and value.dtype != INDEX:
            steps[value] = "constant", value.dtype, value.value
        elif isinstance(value, Call) and value.dtype != INDEX and not calls.is_foreign(value):
            if (
                not all((yield from each(map(walk, value.operands))))
                or len(steps) > _MOST_FUSED_STEPS
            ):
                return False
            numbers = {step: number for number, step in enumerate(steps)}
            steps[value] = value.function, value.dtype, *map(numbers.get, value.operands)
        return value in steps

    if not used or not walked(walk(body)):
        return None
    shapes = [inputs[number].shape for number in used]
    with suppress(Error):
        if broadcast_shapes(shapes) == result.shape:
            return used, tuple(steps.values())
    return None


def _side_by_side(results: Sequence[Tensor]) -> Tensor:
    """A node is one tensor, so several results travel as their bits, in the widest one's words."""
    word, ends = _word_for(results), _ends_of(results)

    def element(position: Expr) -> Expr:
        value: Expr = arithmetic.constant(0, word)
        for result, start, stop in reversed(list(zip(results, ends, ends[1:], strict=False))):
            own = result[index.unravel(position - start, result.shape)]
            bits = arithmetic.cast(own if own.dtype == BOOL else bits_of(own), word)
            value = arithmetic.select(position < stop, bits, value)
        return value

    return compute((ends[-1],), element, "results")


def _taken_apart(node: Node, results: Sequence[Tensor], build: Builder) -> list[Node]:
    parts = []
    for result, start in zip(results, _ends_of(results), strict=False):
        size = index.product(result.shape)
        words = build(movement.slice_, node, starts=(start,), steps=(1,), sizes=(size,))
        bits = BOOL if result.dtype == BOOL else f"uint{8 * dtypes.byte_width(result.dtype)}"
        steps: list[Step] = [("input", 0)]
        for function, dtype, before in (
            ("cast", bits, node.dtype),
            ("bitcast", result.dtype, bits),
        ):
            steps += [(function, dtype, len(steps) - 1)] * (dtype != before)
        parts.append(build.reshape(build(custom.formula, words, steps=tuple(steps)), result.shape))
    return parts


def _word_for(results: Sequence[Tensor]) -> str:
    return f"uint{8 * max(dtypes.byte_width(result.dtype) for result in results)}"


def _ends_of(results: Sequence[Tensor]) -> list[Size]:
    return list(map(index.plain, accumulate((index.product(x.shape) for x in results), initial=0)))
