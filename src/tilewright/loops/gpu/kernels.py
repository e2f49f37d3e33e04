"""From a scheduled function to its launches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright import dtypes
from tilewright.errors import ScheduleError
from tilewright.locks import cached_property
from tilewright.loops import index
from tilewright.loops.elementary import approximate_functions
from tilewright.loops.expr import Buffer, Expr, Shape, Size, Var
from tilewright.loops.gpu.barriers import insert_barriers
from tilewright.loops.gpu.exchanges import through_shared_memory
from tilewright.loops.gpu.pipelining import fetch_ahead
from tilewright.loops.gpu.subgroups import keep_in_registers, read_in_blocks
from tilewright.loops.gpu.tensor_cores import use_tensor_cores
from tilewright.loops.gpu.threads import (
    Indices,
    hardware_indices,
    is_shared,
    map_to_threads,
    within_grid_limits,
)
from tilewright.loops.gpu.vectors import VECTOR_BYTES, widen_accesses
from tilewright.loops.memory import aligned_bytes, flatten_buffers
from tilewright.loops.rewrite import subexpressions
from tilewright.loops.stmt import (
    BLOCK_KINDS,
    THREAD_KINDS,
    Allocate,
    For,
    Function,
    Grid,
    LoopKind,
    Stmt,
    buffers_in,
    children,
    own_expressions,
    statements_in,
)
from tilewright.loops.verify import verify
from tilewright.runtime.program import Gpu

_MOST_PRIVATE_BYTES = 64 << 10
_MOST_CUDA_THREADS_ALONG_Z = 64
# What every device takes, since a saved model may meet any.
_MOST_ARGUMENT_BYTES = {"cuda": 4096, "opencl": 1024}
_ARGUMENT_BYTES = 8


@dataclass(frozen=True, eq=False)
class ThreadProgram:
    """What each thread of one launch runs. Its buffers are flat."""

    function: Function
    indices: Indices
    coordinates: Mapping[Var, Expr]  # of the block, where they are computed from one index
    arguments: tuple[int, ...]  # the position of each buffer among those of the `Launches`
    is_one_subgroup: bool

    @property
    def grid(self) -> Shape:
        return self._extents(BLOCK_KINDS)

    @property
    def block(self) -> tuple[int, ...]:
        return tuple(int(index.of(extent).high) for extent in self._extents(THREAD_KINDS))

    @property
    def may_fail(self) -> bool:
        statements = statements_in(self.function.body)
        return any(value.may_fail for s in statements for value in own_expressions(s))

    @property
    def shared_bytes(self) -> int:
        return _bytes_of(self.function.body, shared=True)

    def _extents(self, kinds: tuple[LoopKind, ...]) -> Shape:
        extents = (self.indices[kind].extent if kind in self.indices else None for kind in kinds)
        return tuple(1 if extent is None else index.plain(extent) for extent in extents)


@dataclass(frozen=True, eq=False)
class Launches:
    """Their buffers are the function's own, and then the temporaries that pass between them."""

    programs: tuple[ThreadProgram, ...]
    grids: tuple[Grid, ...]  # the one that each program stands for
    host: Stmt  # those, in the branches and loops that launch them
    temporaries: tuple[Size, ...]  # the bytes of each

    @cached_property
    def uses_float64(self) -> bool:
        statements = (s for program in self.programs for s in statements_in(program.function.body))
        roots = (value for statement in statements for value in own_expressions(statement))
        return any(value.dtype == "float64" for root in roots for value in subexpressions(root))


def launches_of(function: Function, gpu: Gpu) -> Launches:
    """The function's body is grids, inside branches, loops and the allocations of temporaries."""
    function = flatten_buffers(function)
    parts = list(_outside_grids(function.body, function.sizes))
    temporaries = [part.buffer for part, _ in parts if isinstance(part, Allocate)]
    grids = {part: sizes for part, sizes in parts if isinstance(part, Grid)}
    buffers = (*function.buffers, *temporaries)
    programs = (
        _thread_program(Function(f"{function.name}_{number}", buffers, sizes, grid.body), gpu)
        for number, (grid, sizes) in enumerate(grids.items())
    )
    lengths = (aligned_bytes(buffer.length, buffer.dtype) for buffer in temporaries)
    return Launches(tuple(programs), tuple(grids), function.body, tuple(lengths))


def _outside_grids(
    statement: Stmt, sizes: tuple[Var, ...]
) -> Iterator[tuple[Stmt, tuple[Var, ...]]]:
    """The grids and the statements around them. To each, the loops around it are further sizes."""
    yield statement, sizes
    if isinstance(statement, For):
        sizes += (statement.variable,)
    for child in () if isinstance(statement, Grid) else children(statement):
        yield from _outside_grids(child, sizes)


def _thread_program(function: Function, gpu: Gpu) -> ThreadProgram:
    indices = hardware_indices(function.body)
    body = fetch_ahead(through_shared_memory(map_to_threads(function.body, indices), indices))
    threads = [indices[kind] for kind in THREAD_KINDS if kind in indices]
    lane = indices.get(LoopKind.THREAD_X, Var("thread", 1))
    is_one_subgroup = len(threads) == 1 and lane.high + 1 == gpu.subgroup_size
    if is_one_subgroup:
        body = keep_in_registers(body, lane)
    if is_one_subgroup and gpu.kind == "opencl":
        body = read_in_blocks(body, lane)
    body = widen_accesses(insert_barriers(body, set(threads)))
    body = approximate_functions(body, ["bfloat16"], on_gpu=True)
    if gpu.kind == "cuda":
        body = use_tensor_cores(body, lane)
    used = buffers_in(body)
    arguments = tuple(number for number, buffer in enumerate(function.buffers) if buffer in used)
    function = replace(function, buffers=tuple(function.buffers[n] for n in arguments), body=body)
    verify(replace(function, sizes=(*function.sizes, *indices.values())))
    program = ThreadProgram(function, *within_grid_limits(indices), arguments, is_one_subgroup)
    _check_limits(program, gpu)
    return program


def _allocated(body: Stmt, shared: bool) -> Iterator[Buffer]:
    allocations = (s for s in statements_in(body) if isinstance(s, Allocate))
    return iter(dict.fromkeys(s.buffer for s in allocations if is_shared(s) == shared))


def _bytes_of(body: Stmt, shared: bool) -> int:
    total = 0
    for buffer in _allocated(body, shared):
        if not isinstance(buffer.length, int):
            raise ScheduleError(
                f"The part of {buffer.name} that a {'block' if shared else 'thread'} holds has "
                f"{buffer.length} elements, but must have a constant size. Compute it further in."
            )
        size = buffer.length * dtypes.byte_width(buffer.dtype)
        total += size + -size % VECTOR_BYTES
    return total


def _argument_bytes(program: ThreadProgram, gpu: Gpu) -> int:
    """One that may fail takes one more of each kind, and OpenCL's buffers come with offsets."""
    function = program.function
    buffers, sizes = (len(each) + program.may_fail for each in (function.buffers, function.sizes))
    return _ARGUMENT_BYTES * (buffers * (2 if gpu.kind == "opencl" else 1) + sizes)


def _check_limits(program: ThreadProgram, gpu: Gpu) -> None:
    private = _bytes_of(program.function.body, shared=False)
    deepest = _MOST_CUDA_THREADS_ALONG_Z if gpu.kind == "cuda" else gpu.most_threads
    for need, limit, what, cure in (
        (index.product(program.block), gpu.most_threads, "threads in a block", "Bind fewer"),
        (program.block[2], deepest, "threads along threadIdx.z", "Bind that loop to x or y"),
        (program.shared_bytes, gpu.shared_bytes, "bytes of shared memory", "Use smaller tiles"),
        (private, _MOST_PRIVATE_BYTES, "bytes in each thread", "Use smaller tiles"),
        (
            _argument_bytes(program, gpu),
            _MOST_ARGUMENT_BYTES[gpu.kind],
            "bytes of arguments for its tensors and open sizes",
            "Fix the sizes, or divide the work among operators with fewer inputs",
        ),
    ):
        if need > limit:
            raise ScheduleError(
                f"The kernel needs {need} {what}, but the limit is {limit}. {cure}."
            )
