"""The activations that recurrent layers and fused products name in an attribute."""

from collections.abc import Callable
from itertools import zip_longest

from tilewright.errors import Error
from tilewright.frontends.builder import Builder
from tilewright.graph.ir import Node
from tilewright.operators import elementwise
from tilewright.operators.elementwise import add, less, maximum, minimum, multiply, where

Activation = Callable[[Node], Node]


def swish(build: Builder, x: Node, alpha: float = 1.0) -> Node:
    gate = build(elementwise.sigmoid, x if alpha == 1 else build(multiply, x, alpha))
    return build(multiply, x, gate)


def clip(build: Builder, x: Node, least: float, greatest: float) -> Node:
    return build(minimum, build(maximum, x, least), greatest)


def _affine(build: Builder, x: Node, alpha: float, beta: float) -> Node:
    return build(add, build(multiply, x, alpha), beta)


def _hard_sigmoid(build: Builder, x: Node, alpha: float, beta: float) -> Node:
    return clip(build, _affine(build, x, alpha, beta), 0, 1)


def _hard_swish(build: Builder, x: Node, alpha: float, beta: float) -> Node:
    return build(multiply, x, _hard_sigmoid(build, x, alpha, beta))


def _scaled_tanh(build: Builder, x: Node, alpha: float, beta: float) -> Node:
    return build(multiply, build(elementwise.tanh, build(multiply, x, beta)), alpha)


def _scaled_softplus(build: Builder, x: Node, alpha: float, beta: float) -> Node:
    return build(multiply, build(elementwise.softplus, build(multiply, x, beta)), alpha)


def _thresholded_relu(build: Builder, x: Node, alpha: float) -> Node:
    return build(where, build(less, alpha, x), x, 0)


def _elu(build: Builder, x: Node, alpha: float) -> Node:
    return build(elementwise.exponential_linear, x, scale=alpha)


def _selu(build: Builder, x: Node, alpha: float, gamma: float) -> Node:
    return build(multiply, _elu(build, x, alpha), gamma)


def _softsign(build: Builder, x: Node) -> Node:
    return build(elementwise.divide, x, build(add, build(elementwise.absolute, x), 1))


# Each function, with the defaults of the parameters that it takes.
_FUNCTIONS: dict[str, tuple[Callable[..., Node], tuple[float, ...]]] = {
    "affine": (_affine, (1.0, 0.0)),
    "clip": (clip, (-float("inf"), float("inf"))),
    "elu": (_elu, (1.0,)),
    "hardsigmoid": (_hard_sigmoid, (0.2, 0.5)),
    "hardswish": (_hard_swish, (1 / 6, 0.5)),
    "leakyrelu": (lambda build, x, alpha: build(elementwise.leaky_relu, x, alpha), (0.01,)),
    "parametricsoftplus": (_scaled_softplus, (1.0, 1.0)),
    "relu": (lambda build, x: build(elementwise.relu, x), ()),
    "scaledtanh": (_scaled_tanh, (1.0, 1.0)),
    "selu": (_selu, (1.6732631921768188, 1.0507010221481323)),
    "sigmoid": (lambda build, x: build(elementwise.sigmoid, x), ()),
    "silu": (swish, ()),
    "softplus": (lambda build, x: build(elementwise.softplus, x), ()),
    "softsign": (_softsign, ()),
    "tanh": (lambda build, x: build(elementwise.tanh, x), ()),
    "thresholdedrelu": (_thresholded_relu, (1.0,)),
}


def default_parameters(name: str) -> tuple[float, ...]:
    if name.lower() not in _FUNCTIONS:
        raise Error(f"the activation {name!r} is unknown")
    return _FUNCTIONS[name.lower()][1]


def named_activation(build: Builder, name: str, *given: float | None) -> Activation:
    """A parameter that is None, or missing, has its default."""
    defaults = default_parameters(name)
    pairs = zip_longest(given[: len(defaults)], defaults)
    parameters = [default if value is None else value for value, default in pairs]
    return lambda x: _FUNCTIONS[name.lower()][0](build, x, *parameters)
