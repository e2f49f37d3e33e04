"""Compiles a graph's kernels: from the cache, in other processes, or here.

An order is plain data that says all that a CPU kernel's code depends on. So it is the kernel's key
in the cache, before any lowering, and it is what another process is sent. Every process works from
the order alone, and so makes the same code.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilewright.cache import Entry, Kind
from tilewright.compiler.backend import backend_for
from tilewright.compiler.code import Kernel
from tilewright.compiler.crew import Crew
from tilewright.compiler.kernel import (
    GroupKernel,
    Plan,
    compile_group,
    plan_group,
    template_for,
)
from tilewright.compiler.options import Options
from tilewright.graph.description import decoded, describe, described_group, encoded
from tilewright.graph.fusion import Group
from tilewright.kernels.workload import Template
from tilewright.loops.expr import Var
from tilewright.loops.stmt import NOTHING, Function
from tilewright.operators.custom import CustomOperator

# A kernel, and the open sizes in terms of which it was compiled, in the description's order.
Compiled = tuple[GroupKernel, list[Var]]


@dataclass(frozen=True)
class _Order:
    symbol: str
    description: dict[str, Any]
    pitches: list[int | None]  # of the inputs, and then the result
    template: Template | None  # a routine has none
    options: Options

    @classmethod
    def of(cls, group: Group, symbol: str, options: Options) -> "_Order":
        template = template_for(group, symbol, options)
        own = Options(options.machine, leaves_vectors_to_llvm=options.leaves_vectors_to_llvm)
        return cls(symbol, describe(group)[0], group.listed_pitches, template, own)

    @property
    def entry(self) -> Entry:
        parts = self.symbol, self.description, self.pitches, repr(self.template)
        return Entry.of(Kind.KERNEL, json.dumps([*parts, self.options.identity]))

    def plan(self) -> tuple[Plan, list[Var]]:
        group, sizes = described_group(self.description)
        pairs = zip([*group.inputs, group.result], self.pitches, strict=True)
        group.pitches = {node: pitch for node, pitch in pairs if pitch}
        return plan_group(group, self.template, self.symbol, self.options), sizes


def compile_groups(groups: Mapping[str, Group], options: Options) -> dict[str, Compiled]:
    """Both are keyed by symbol."""
    backend, host = backend_for(options.machine), options.on_host
    done: dict[str, Compiled] = {}
    for symbol, group in groups.items():
        is_placed = options.machine.kind != "llvm" and backend._takes(group, options)
        # No order could say what a user's function does.
        is_custom = group.anchor and isinstance(group.anchor.operator, CustomOperator)
        if is_placed or is_custom or options.dumps:
            options.progress("Compiling kernels", len(done), len(groups))
            compiled = compile_group(group, symbol, options if is_placed else host)
            done[symbol] = compiled, describe(group)[1]
    # Anchors first: they take longest, and short jobs at the end keep every process busy.
    rest = (symbol for symbol in groups if symbol not in done)
    ranked = sorted(rest, key=lambda symbol: groups[symbol].anchor is None)
    orders = [_Order.of(groups[symbol], symbol, host) for symbol in ranked]
    if options.crew:
        return done | _fill(orders, options.crew, host)
    with Crew(options.threads) as crew:
        return done | _fill(orders, crew, host)


def _fill(orders: list[_Order], crew: Crew, options: Options) -> dict[str, Compiled]:
    done: dict[str, Compiled] = {}

    def finish(order: _Order, packed: bytes | None) -> None:
        options.progress("Compiling kernels", len(done), len(orders))
        plan, sizes = order.plan()
        if packed is None:
            kernel = _compiled(order, plan)
            kernel = replace(kernel, code=partial(_stored, order, kernel, sizes))
        else:
            kernel = _unpacked(packed, order.symbol, plan, sizes)
        done[order.symbol] = plan.with_kernel(kernel), sizes

    missing = []
    for order in orders:
        if packed := order.entry.read():
            finish(order, packed)
        else:
            missing.append(order)
    for number, packed in crew.share(_work, missing):
        finish(missing[number], packed)
    return done


def _work(order: _Order) -> bytes:
    plan, sizes = order.plan()
    packed = _packed(_compiled(order, plan), sizes)
    order.entry.write(packed)
    return packed


def _compiled(order: _Order, plan: Plan) -> Kernel:
    kernel = plan.compile(order.options)
    assert isinstance(kernel, Kernel)
    return kernel


def _stored(order: _Order, kernel: Kernel, sizes: list[Var]) -> bytes:
    order.entry.write(_packed(kernel, sizes))
    return kernel.code()


def _packed(kernel: Kernel, sizes: list[Var]) -> bytes:
    """What a caller must know of the kernel, as a line of JSON, and then its code."""
    function = kernel.function
    formulas = encoded((function.sizes, function.shared_scratch, function.thread_scratch), sizes)
    return json.dumps([formulas, sorted(kernel.extensions)]).encode() + b"\n" + kernel.code()


def _unpacked(packed: bytes, symbol: str, plan: Plan, sizes: list[Var]) -> Kernel:
    line, code = packed.split(b"\n", 1)
    formulas, extensions = json.loads(line)
    parameters, *scratch = decoded(formulas, sizes)
    signature = Function(symbol, tuple(plan.arguments), parameters, NOTHING, *scratch)
    return Kernel(signature, lambda: code, plan.operations, frozenset(extensions))
