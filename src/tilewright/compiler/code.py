"""What a back end is given for one kernel, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.errors import Error
from tilewright.loops import index
from tilewright.loops.expr import Expr, Size, Var
from tilewright.loops.gpu.kernels import Launches
from tilewright.loops.rewrite import substitute
from tilewright.loops.stmt import Function
from tilewright.schedule.intrinsic import Intrinsic


class Declined(Error):
    """The back end cannot run a kernel. In a model, the CPU then does."""


@dataclass(frozen=True, eq=False)
class Lowered:
    function: Function
    operations: Size = 0
    intrinsics: Sequence[Intrinsic] = ()
    is_users: bool = False  # so it may have pragmas, calls, and checks with messages
    is_hand_written: bool = False  # in part, so it counts on an optimiser as C would


@dataclass(frozen=True, eq=False)
class Kernel:
    """Native code, which may drive an accelerator."""

    function: Function  # without its body, which the collector would scan again and again
    code: Callable[[], bytes]  # waits for LLVM
    operations: Size
    extensions: frozenset[str]  # what it needs beyond the vector unit
    place: str = "cpu"  # these two are as in `Step`
    messages: tuple[str, ...] = ()
    callbacks: tuple[str, ...] = ()  # as in `Program`


@dataclass(frozen=True, eq=False)
class GpuKernel:
    function: Function
    code: Callable[[], Mapping[str, bytes]]  # by form; waits for NVRTC
    operations: Size
    launches: Launches
    place: str
    messages: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class KernelCall:
    kernel: Kernel | GpuKernel
    step: int
    sizes: Mapping[Var, Var]  # the caller's names for some of the kernel's

    def renamed(self, size: Size) -> Expr:
        """A formula of the kernel's sizes, in those of its caller."""
        return substitute(index.of(size), self.sizes)

    @property
    def scratch(self) -> tuple[Expr, Expr]:
        function = self.kernel.function
        return self.renamed(function.shared_scratch), self.renamed(function.thread_scratch)
