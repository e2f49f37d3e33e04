"""`tvm.relay.build_module`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tilewright.compiler.driver import compile_model
from tilewright.errors import Error
from tilewright.frontends.relay import syntax
from tilewright.frontends.relay.model import infer_types
from tilewright.frontends.relay.syntax import IRModule
from tilewright.records.reading import read_any_records
from tilewright.runtime.literals import as_array
from tilewright.tvm import nd
from tilewright.tvm.autotvm.dispatcher import current_history
from tilewright.tvm.libraries import FactoryModule, fingerprint
from tilewright.tvm.models import as_module, with_params
from tilewright.tvm.target import resolved
from tilewright.tvm.transform import PassContext, options_for

__all__ = ["bind_params_by_name", "build", "build_config", "create_executor"]

_EXECUTORS = ("debug", "graph", "vm", "aot")


def build(
    mod: Any,
    target: Any = None,
    target_host: Any = None,
    params: Mapping[str, Any] | None = None,
    mod_name: str = "default",
) -> FactoryModule:
    options = options_for(resolved(target, target_host), PassContext.current())
    model, history = with_params(mod, params), current_history()
    compiled = compile_model(model, options, history.records or read_any_records(history.own_file))
    bound = {name: fingerprint(value) for name, value in (params or {}).items()}
    gpu = options.machine.gpu
    return FactoryModule(compiled, mod_name, bound, gpu.kind if gpu else "cpu", history.sources)


def build_config(
    opt_level: int = 2,
    required_pass: Iterable[str] | None = None,
    disabled_pass: Iterable[str] | None = None,
) -> PassContext:
    return PassContext(opt_level, required_pass, disabled_pass)


def bind_params_by_name(func: syntax.Function, params: Mapping[str, Any]) -> syntax.Function:
    body = func.body
    for var in reversed(func.params):
        if var.name_hint in params:
            array = as_array(params[var.name_hint], f"The parameter {var.name_hint!r}")
            body = syntax.Let(var, syntax.Constant(array.copy()), body)
    unbound = [var for var in func.params if var.name_hint not in params]
    return syntax.Function(unbound, body, func.ret_type)


class Executor:
    def __init__(self, mod: Any, device: nd.Device, target: Any, params: Any) -> None:
        self.mod = IRModule() if mod is None else as_module(mod)
        self.device, self.target, self._params = device, target, params

    def evaluate(self, expr: Any = None) -> Any:
        """A Python function for a Relay function, and otherwise the expression's value."""
        if isinstance(expr, syntax.GlobalVar):
            expr = self.mod[expr]
        module = self.mod if expr is None else IRModule.from_expr(expr, self.mod.functions)
        infer_types(module)
        executor = build(module, self.target, params=self._params)["default"](self.device)
        names = list(executor.get_input_info()[0])

        def function(*arguments: Any, **keywords: Any) -> Any:
            if len(arguments) > len(names) or keywords.keys() != set(names[len(arguments) :]):
                raise Error(f"The function takes each of these once: {', '.join(names)}.")
            executor.run(**dict(zip(names, arguments, strict=False)), **keywords)
            outputs = map(executor.get_output, range(executor.get_num_outputs()))
            return _nested(outputs, module["main"].ret_type)

        is_value = expr is not None and not isinstance(expr, syntax.Function) and not names
        return function() if is_value else function


def _nested(outputs: Iterator[nd.NDArray], type_: syntax.Type | None) -> Any:
    if isinstance(type_, syntax.TupleType):
        return [_nested(outputs, field) for field in type_.fields]
    if type_ is not None:
        return next(outputs)
    flat = list(outputs)  # whose types depend on the inputs
    return flat if len(flat) > 1 else flat[0]


def create_executor(
    kind: str = "debug",
    mod: Any = None,
    device: Any = None,
    target: Any = "llvm",
    params: Mapping[str, Any] | None = None,
    *,
    ctx: Any = None,
) -> Executor:
    """Every kind compiles the model as `build` does."""
    if kind not in _EXECUTORS:
        raise Error(f"There is no executor {kind!r}. Choose from {', '.join(_EXECUTORS)}.")
    return Executor(mod, nd.chosen_device(device, ctx, nd.device(target)), target, params)
