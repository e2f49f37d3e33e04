"""The back ends for GPUs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tilewright.backends.c.dialects import CUDA, OPENCL, Dialect
from tilewright.backends.c.kernels import translate_kernels
from tilewright.compiler import codes
from tilewright.compiler.backend import Backend
from tilewright.compiler.code import Declined, GpuKernel, Lowered
from tilewright.compiler.options import Options
from tilewright.compiler.survey import surveyed
from tilewright.graph.fusion import Group
from tilewright.kernels.gpu.selection import candidate_gpu_templates, default_gpu_template
from tilewright.kernels.workload import Template, Workload
from tilewright.kernels.written import suits_gpu
from tilewright.loops.gpu.kernels import launches_of
from tilewright.loops.gpu.routines import as_grids
from tilewright.loops.printer import format_function
from tilewright.loops.stmt import Function
from tilewright.operators.custom import CustomOperator
from tilewright.runtime.program import Gpu

Forms = Callable[[], Mapping[str, bytes]]


class _GpuBackend(Backend, ABC):
    dialect: Dialect
    suffix: str

    @abstractmethod
    def _code(self, source: str, name: str, options: Options) -> Forms: ...

    def _takes(self, group: Group, options: Options) -> bool:
        if group.anchor and isinstance(group.anchor.operator, CustomOperator):
            return suits_gpu(Workload(group, options.machine))
        return True

    def _default_template(self, workload: Workload, options: Options) -> Template:
        return default_gpu_template(workload, in_halves=options.precision == "fp16")

    def _candidate_templates(self, workload: Workload, options: Options) -> Iterable[Template]:
        return candidate_gpu_templates(workload, in_halves=options.precision == "fp16")

    def _compile(self, lowered: Lowered, options: Options) -> GpuKernel:
        gpu, survey = _gpu_of(options), surveyed(lowered, options.machine)
        if survey.needs_llvm or survey.has_effects:
            raise Declined(
                f"A {self.name} kernel can call only that language's pure functions. Use 'llvm'."
            )
        function = survey.function
        launches = launches_of(function, gpu)
        if launches.uses_float64 and not gpu.has_float64:
            raise Declined("The kernel computes in float64, which the device lacks. Use float32.")
        source = translate_kernels(launches.programs, self.dialect)
        options.dump("loops", lambda: format_function(function))
        options.dump(self.suffix, lambda: source)
        code = self._code(source, function.name, options)
        return GpuKernel(function, code, lowered.operations, launches, self.name, survey.messages)

    def _compile_routine(self, function: Function, options: Options) -> GpuKernel:
        if (grids := as_grids(function.body, _gpu_of(options).most_threads)) is None:
            raise Declined("The work is serial.")
        return self._compile(Lowered(replace(function, body=grids)), options)


class Cuda(_GpuBackend):
    dialect, suffix = CUDA, "cu"

    def _code(self, source: str, name: str, options: Options) -> Forms:
        code = codes.cuda_code(source, name, _gpu_of(options).architecture)
        options.dump("ptx", lambda: code()["ptx"].decode())
        return code


class OpenCl(_GpuBackend):
    dialect, suffix = OPENCL, "cl"

    def _code(self, source: str, name: str, options: Options) -> Forms:
        return lambda: {"cl": source.encode()}  # for the driver of whichever device loads it


def _gpu_of(options: Options) -> Gpu:
    assert options.machine.gpu is not None
    return options.machine.gpu
