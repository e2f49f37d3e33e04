"""`te.scan`: a recurrence along the first axis."""

from collections.abc import Sequence
from typing import Any

from tilewright.errors import Error
from tilewright.loops import index
from tilewright.loops.arithmetic import TRUE
from tilewright.loops.rewrite import loads_in
from tilewright.schedule.bounds import cell_of
from tilewright.te.kernels import checked_tensors
from tilewright.tensors.tensor import Scan, Tensor, compute, in_dependency_order

Tensors = Tensor | Sequence[Tensor]


def scan(
    init: Tensors,
    update: Tensors,
    state_placeholder: Tensors,
    inputs: Tensors | None = None,
    name: str = "scan",
) -> Any:
    """The tensor that starts with the rows of `init`, and has those of `update` from there on.

    `update` reads the earlier rows through the placeholder. Several of each give several results.
    `inputs` is TVM's hint, and changes nothing here.
    """
    inits, updates, states = (checked_tensors(each) for each in (init, update, state_placeholder))
    if not len(inits) == len(updates) == len(states) > 0:
        raise Error(f"{name} needs one init and one update for each state.")
    for parts in zip(inits, updates, states, strict=True):
        _check_shapes(name, *parts, inits[0], states[0])
    if len({*updates, *states}) < 2 * len(states):
        raise Error(f"Each state of {name} needs its own placeholder and its own update.")
    if set(states).intersection(in_dependency_order(inits)):
        raise Error(f"An init of {name} reads a state, which has no rows yet.")
    # Each init is computed straight into its result, so it must be a formula of its own.
    inits = [
        each if each.op.body is not None and inits.count(each) == 1 else _copy(each)
        for each in inits
    ]
    first, *others = (
        Tensor(f"{name}.v{number}" if states[1:] else name, state.shape, state.dtype)
        for number, state in enumerate(states)
    )
    op = Scan(
        first,
        others=tuple(others),
        inits=tuple(inits),
        updates=tuple(updates),
        states=tuple(states),
    )
    _check_steps(op)
    op.attach()
    return op.outputs if others else first


def _copy(tensor: Tensor) -> Tensor:
    return compute(tensor.shape, lambda *i: tensor[i], f"{tensor.name}.init")


def _check_shapes(
    name: str, init: Tensor, update: Tensor, state: Tensor, first_init: Tensor, first_state: Tensor
) -> None:
    if not state.is_placeholder or update.is_placeholder or not state.shape:
        raise Error(
            f"Each state of {name} must be a placeholder with a time axis, and have a formula "
            "as its update."
        )
    fits = (
        update.shape == state.shape
        and init.shape == (*first_init.shape[:1], *state.shape[1:])
        and state.shape[:1] == first_state.shape[:1]
        and init.ndim == state.ndim
        and init.dtype == update.dtype == state.dtype
    )
    if not fits:
        raise Error(
            f"In {name}, the init {init} and the update {update} do not fit the state {state}. "
            "They need its type and shape, but for the inits' first axis. All states have as many "
            "rows."
        )


def _check_steps(op: Scan) -> None:
    for tensor in cell_of(op):
        if tensor.op.body is None or tensor.shape[:1] != op.tensor.shape[:1]:
            raise Error(
                f"{tensor.name} reads a state of {op.name}, so it must be a te.compute whose first "
                "axis is time."
            )
        step = tensor.op.axis[0]
        for load in (load for load in loads_in(tensor.op.body) if load.buffer in op.states):
            lag = step - load.operands[0]
            is_given = index.less(load.operands[0], op.given_rows)
            if not index.is_nonnegative(lag - 1) and is_given is not TRUE:
                raise Error(
                    f"{tensor.name} reads {load} in step {step}, but only earlier rows are known. "
                    f"Read row {step} - 1, or the update of that state."
                )
