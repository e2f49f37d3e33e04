"""Users' own operators. `te/operators.py` makes them of their functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.loops import arithmetic
from tilewright.loops.expr import Call, Expr
from tilewright.operators.elementwise import lift
from tilewright.operators.operator import Attributes, Operator
from tilewright.tensors.tensor import Tensor

# ("input", its number), ("constant", type, value), or (function, type, its operands' numbers...).
Step = tuple[Any, ...]


def _by_steps(*inputs: Expr, steps: Sequence[Step]) -> Expr:
    values: list[Expr] = []
    for kind, *details in steps:
        if kind == "input":
            values.append(inputs[details[0]])
        elif kind == "constant":
            values.append(arithmetic.constant(details[1], details[0]))
        else:
            values.append(Call(kind, tuple(values[number] for number in details[1:]), details[0]))
    return values[-1]


# One that is elementwise is plain data, so it is fused, folded and cached like our own.
formula = lift("formula", _by_steps, same_type_from=1 << 30)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CustomOperator(Operator):
    """Any other. Its `formula` only gives the result's type and shape."""

    function: Callable[..., Any]  # the user's
    convert: Callable[..., Any]  # for the ONNX importer
    # Calls the function, given some knobs' values. Gives a `Schedule`, and what each knob offers.
    write: Callable[
        [Sequence[Tensor], Attributes, Mapping[str, Any]], tuple[Any, Mapping[str, Sequence[Any]]]
    ]
