"""`InferenceSession`."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.errors import Error, did_you_mean
from tilewright.files import PathLike
from tilewright.ort.binding import IOBinding
from tilewright.ort.errors import Fail, InvalidArgument, WrongType, WrongUse, WrongValue
from tilewright.ort.metadata import ModelMetadata, NodeArg
from tilewright.ort.model import Model
from tilewright.ort.options import RunOptions, SessionOptions
from tilewright.ort.providers import CPU, ProviderOptions, Providers, check_providers
from tilewright.ort.values import OrtValue
from tilewright.runtime.interpreter import Stopped
from tilewright.runtime.memory import Array


class InferenceSession:
    """Compiles a model, and runs it as ONNX Runtime's class of this name would."""

    def __init__(
        self,
        path_or_bytes: PathLike | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        """As there, other keywords are ignored."""
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise WrongType(f"A model is a path or bytes, not {type(path_or_bytes).__name__}.")
        if not isinstance(sess_options, SessionOptions | None):
            raise WrongType(_foreign(sess_options, SessionOptions))
        check_providers(providers, provider_options)
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._sess_options = sess_options or SessionOptions()
        # Unlike a plain name, this one is safe from an application's subclass.
        self.__model = model = Model(source, self._sess_options)
        self.__output_names = [output.name for output in model.outputs]
        # Applications read these private names of ONNX Runtime's.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._inputs_meta, self._outputs_meta, self._providers = model.inputs, model.outputs, [CPU]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs of those names, or without any, all of them."""
        return self.__run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.__run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls back with the outputs, `user_data`, and any error's message."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                outputs, message = self.__run(output_names, feed, run_options), ""
            except Error as error:
                outputs, message = [], str(error)
            callback(outputs, user_data, message)

        threading.Thread(target=work, args=[dict(input_feed)]).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self:
            raise WrongValue("This binding belongs to another session.")
        if not (names := list(iobinding._outputs)):
            raise WrongUse("No output is bound. Call bind_output first.")
        try:
            results = self.__run(names, iobinding._inputs, run_options, iobinding._destinations)
        except Error as error:
            raise WrongUse(str(error)) from None
        iobinding._outputs.update(zip(names, map(OrtValue, results), strict=True))

    def __run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        options: RunOptions | None,
        out: Mapping[str, Array] | None = None,
    ) -> list[Any]:
        if names and isinstance(names, str):
            raise WrongType(f"The outputs' names must be a list, such as [{names!r}].")
        for name in names or ():
            if name not in self.__output_names:
                advice = did_you_mean(str(name), self.__output_names)
                raise InvalidArgument(f"The model has no output named {name!r}.{advice}")
        if options is None:
            results = self.__model.run(feed, out or None)
        elif not isinstance(options, RunOptions):
            raise WrongType(_foreign(options, RunOptions))
        else:
            try:
                with options._brake.over_runs():
                    results = self.__model.run(feed, out or None)
            except Stopped:
                raise Fail("The run was stopped, since its terminate flag is set.") from None
        return [results[name] for name in names or self.__output_names]

    def get_inputs(self) -> list[NodeArg]:
        return self.__model.inputs

    def get_outputs(self) -> list[NodeArg]:
        return self.__model.outputs

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self.__model.overridable

    def get_modelmeta(self) -> ModelMetadata:
        return self.__model.metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """No effect: there is no other provider to fall back to."""

    def disable_fallback(self) -> None:
        """No effect: there is no other provider to fall back to."""

    def end_profiling(self) -> str:
        """The name of the trace's file, which is empty since profiling is off."""
        return ""


def _foreign(options: object, wanted: type) -> str:
    given = f"{type(options).__module__}.{type(options).__name__}"
    return f"The options must be a {wanted.__name__} from tilewright.ort, not a {given}."
