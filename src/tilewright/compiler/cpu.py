"""The back end for CPUs."""

from collections.abc import Iterable

from tilewright.compiler.backend import Backend
from tilewright.compiler.code import Kernel, Lowered
from tilewright.compiler.native import native_kernel
from tilewright.compiler.options import Options
from tilewright.graph.fusion import Group
from tilewright.kernels.selection import candidate_templates, default_template
from tilewright.kernels.workload import Template, Workload


class Llvm(Backend):
    def _takes(self, group: Group, options: Options) -> bool:
        return True

    def _default_template(self, workload: Workload, options: Options) -> Template:
        return default_template(workload, allow_winograd="winograd" in options.optimisations)

    def _candidate_templates(self, workload: Workload, options: Options) -> Iterable[Template]:
        return candidate_templates(workload, allow_winograd="winograd" in options.optimisations)

    def _compile(self, lowered: Lowered, options: Options) -> Kernel:
        return native_kernel(lowered, options)
