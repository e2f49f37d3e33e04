"""A session's model: compiled under its options, and run with ONNX Runtime's leniency."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from google.protobuf.message import EncodeError

from tilewright import api, dtypes
from tilewright.errors import Error
from tilewright.files import replacing
from tilewright.locks import new_lock, no_fork
from tilewright.ort import elements, environment, errors
from tilewright.ort.errors import Fail, InvalidArgument, WrongType, WrongValue
from tilewright.ort.metadata import Declarations, NodeArg, Size, read_declarations
from tilewright.ort.options import GraphOptimizationLevel, SessionOptions
from tilewright.ort.values import OrtValue
from tilewright.runtime.memory import Array
from tilewright.runtime.module import Module
from tilewright.runtime.pool import MOST_THREADS
from tilewright.runtime.program import TensorInfo, UnmetRequirement

# ONNX Runtime folds constants from its first level on, and Tilewright from its second.
_OPT_LEVELS = {
    GraphOptimizationLevel.ORT_DISABLE_ALL: 0,
    GraphOptimizationLevel.ORT_ENABLE_BASIC: 2,
    GraphOptimizationLevel.ORT_ENABLE_EXTENDED: 3,
    GraphOptimizationLevel.ORT_ENABLE_LAYOUT: 3,
    GraphOptimizationLevel.ORT_ENABLE_ALL: 3,
}


class Model:
    def __init__(self, source: str | bytes, options: SessionOptions) -> None:
        declared = read_declarations(source)
        self._source, self._settings = source, _settings(options, declared)
        self.inputs = [_pinned(argument, options) for argument in declared.inputs]
        self.outputs, self.metadata = declared.outputs, declared.metadata
        self.overridable = declared.overridable
        self._pins = {
            new.name: [size if isinstance(size, int) else -1 for size in new.shape]
            for old, new in zip(declared.inputs, self.inputs, strict=True)
            if new != old
        }
        self._arguments = {argument.name: argument for argument in self.inputs + self.overridable}
        self._required = {a.name for a in self.inputs if not a.type.startswith("optional")}
        tensors = [argument for argument in self.inputs if "seq(" not in argument.type]
        self._scalars = [a.name for a in tensors if a.is_ranked and not a.shape]
        self._unranked = [a.name for a in tensors if not a.is_ranked]
        # By the ranks of the inputs that declare none.
        self._modules: dict[tuple[int, ...], Module] = {}
        self._compiling = new_lock()
        if not self._unranked:
            found = {info.name: info for info in self._module(()).outputs}
            self.outputs = [_refined(a, found[a.name], self.inputs) for a in self.outputs]
        if options.optimized_model_filepath:
            _write_copy(source, str(options.optimized_model_filepath))

    def run(self, feed: Mapping[str, Any], out: Mapping[str, Array] | None) -> dict[str, Any]:
        inputs = self._arrays(feed)
        module = self._module(tuple([np.ndim(inputs.get(name, 0)) for name in self._unranked]))
        try:
            return module.run(inputs, out=out)
        except UnmetRequirement as error:
            raise Fail(str(error)) from None
        except Error as error:
            raise InvalidArgument(str(error)) from None

    def _arrays(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feed, Mapping):
            raise WrongType(f"The inputs must be a dict, not {type(feed).__name__}.")
        if not self._required <= feed.keys():
            missing = [a.name for a in self.inputs if a.name in self._required - feed.keys()]
            raise WrongValue(f"Required inputs ({missing}) are missing. Given: {list(feed)}.")
        inputs = {
            name: value if type(value) is np.ndarray else self._converted(name, value)
            for name, value in feed.items()
            if value is not None
        }
        for name in self._scalars:  # ONNX Runtime checks no scalar's rank, and callers rely on it
            if isinstance(value := inputs.get(name), np.ndarray) and value.size == 1:
                inputs[name] = value.reshape(())
        return inputs

    def _converted(self, name: str, value: Any) -> Any:
        if isinstance(value, OrtValue):
            return value._content
        argument = self._arguments.get(name)
        if not isinstance(value, list) or argument is None or "seq(" in argument.type:
            return value
        try:
            return np.array(value, dtypes.to_numpy(elements.dtype_of(argument.type)))
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"Input {name!r} is no {argument.type}: {error}") from None

    def _module(self, ranks: tuple[int, ...]) -> Module:
        if module := self._modules.get(ranks):
            return module
        with self._compiling:
            if ranks not in self._modules:
                pairs = zip(self._unranked, ranks, strict=True)
                shapes = self._pins | {name: [-1] * rank for name, rank in pairs}
                try:
                    module = api.compile(self._source, shapes=shapes or None, **self._settings)
                except Error as error:
                    raise Fail(f"Tilewright cannot run this model. {error}") from None
                self._modules[ranks] = module
            return self._modules[ranks]


def _settings(options: SessionOptions, declared: Declarations) -> dict[str, Any]:
    """As arguments of `compile`."""
    if options.enable_profiling:
        raise errors.NotImplemented(
            "Tilewright writes no trace. Turn enable_profiling off, and use "
            "`tilewright run MODEL --profile`."
        )
    if (level := options.graph_optimization_level) not in _OPT_LEVELS:
        raise WrongType(f"{level!r} is no GraphOptimizationLevel.")
    is_shared = not options.use_per_session_threads
    threads = environment.shared_threads() if is_shared else options.intra_op_num_threads
    if not isinstance(threads, int | np.integer):
        raise WrongType(f"The number of threads must be an integer, not {threads!r}.")
    return {
        "opt_level": min(_OPT_LEVELS[level], _best_level(declared)),
        "threads": min(threads, MOST_THREADS) if threads > 0 else None,
        "params": {name: value.numpy() for name, value in options._initializers.items()} or None,
    }


def _best_level(declared: Declarations) -> int:
    """A decoder with a cache mostly multiplies one row, for which the products of level 3 are
    slower. But ONNX Runtime's own operators may need that level, to round their inputs."""
    has_cache = any(argument.name.startswith("past") for argument in declared.inputs)
    return 2 if has_cache and "com.microsoft" not in declared.domains else 3


def _pinned(argument: NodeArg, options: SessionOptions) -> NodeArg:
    def pinned(size: Size, denotation: str) -> Size:
        if isinstance(size, int):
            return size
        named = options._named_sizes.get(size or "", size)
        return options._denoted_sizes.get(denotation.lower(), named)

    return replace(argument, shape=list(map(pinned, argument.shape, argument.denotations)))


def _refined(output: NodeArg, found: TensorInfo, inputs: Sequence[NodeArg]) -> NodeArg:
    """With what the compiler has learnt about it. Its own names for sizes mean nothing outside."""
    if found.is_sequence or (output.is_ranked and len(output.shape) != len(found.shape)):
        return output
    names = {size for argument in inputs for size in argument.shape}

    def merged(declared: Size, size: int | str) -> Size:
        is_better = isinstance(size, int) or (declared is None and size in names)
        return size if is_better else declared

    declared = output.shape or [None] * len(found.shape)
    kind = output.type if found.is_optional else elements.tensor_type(found.dtype)
    return NodeArg(output.name, kind, list(map(merged, declared, found.shape)))


def _write_copy(source: str | bytes, path: str) -> None:
    """Applications load this file in their next start, so it must exist."""
    with no_fork:
        import onnx  # slow to load, and rarely needed

    if path.endswith(".ort"):
        raise errors.NotImplemented(
            f"Tilewright cannot write {path}. Choose a name that ends in .onnx."
        )
    warnings.warn(f"{path} gets the model as it is: Tilewright optimises no files.", stacklevel=4)
    model = onnx.load(source) if isinstance(source, str) else onnx.load_from_string(source)
    try:
        with replacing(path) as file:
            file.write(model.SerializeToString())
    except (Error, EncodeError) as error:
        raise Fail(f"optimized_model_filepath cannot be honoured. {error}") from None
