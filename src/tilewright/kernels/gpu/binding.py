"""The two ways in which templates deal a stage's elements to a GPU's threads."""

from tilewright.kernels.pointwise import is_at_most
from tilewright.loops import index
from tilewright.loops.stmt import BLOCK_KINDS, LoopKind
from tilewright.runtime.program import Gpu
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.stage import Stage, ThreadAxis
from tilewright.tensors.tensor import Axis, Tensor

BLOCK_X, BLOCK_Y, BLOCK_Z = map(ThreadAxis, BLOCK_KINDS)
THREAD = ThreadAxis(LoopKind.THREAD_X)
THREADS = 256
VECTOR = 4


def power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def block_threads(gpu: Gpu, wanted: int = THREADS) -> int:
    """The largest power of two that is allowed, up to `wanted`."""
    return power_of_two(min(wanted, gpu.most_threads))


def block_sizes(gpu: Gpu) -> list[int]:
    """The numbers of threads in a block that are worth measuring."""
    return sorted({block_threads(gpu, wanted) for wanted in (32, 64, 128, 256, 512)})


def schedule_threads(
    stage: Stage, gpu: Gpu, threads: int = THREADS, vector: int = VECTOR
) -> Axis | None:
    """One thread for each element, or each short vector of them. Gives the threads' loop."""
    if not stage.op.axis:
        return None
    *axes, last = stage.op.axis
    threads = block_threads(gpu, threads)
    # Vectors pay only once every unit has a block to run.
    is_small = is_at_most(index.product(stage.op.tensor.shape), gpu.units * threads)
    if vector > 1 and not is_small and index.divides(vector, last.size):
        last, lane = stage.split(last, vector)
        stage.vectorize(lane)
    block, thread = stage.split(stage.fuse(*axes, last), threads, tail="mask")
    stage.bind(block, BLOCK_X)
    stage.bind(thread, THREAD)
    return thread


def share(
    schedule: Schedule, tensor: Tensor, parent: Stage, loop: Axis, threads: int, vector: int = 1
) -> Stage:
    """All threads compute, into shared memory, the part of `tensor` that the loop's body reads."""
    total = schedule.cache_write(tensor, "local") if tensor.op.reducer else None
    stage = schedule[tensor]
    stage.set_scope("shared")
    stage.compute_at(parent, loop)
    *axes, last = stage.op.axis
    if vector > 1:
        last, lane = stage.split(last, vector)
        stage.vectorize(lane)
    turn, thread = stage.split(stage.fuse(*axes, last), threads, tail="mask")
    stage.unroll(turn)
    stage.bind(thread, THREAD)
    if total is not None:
        schedule[total].compute_at(stage, thread)
    return stage


def keep_in_registers(sums: Stage, parent: Stage, loop: Axis) -> None:
    """The thread's part of a reduction, with its own loops written out inside the reducing ones."""
    sums.compute_at(parent, loop)
    *spatial, last = own = [leaf for leaf in sums.leaves if not leaf.is_reduction]
    sums.reorder(*(leaf for leaf in sums.leaves if leaf.is_reduction), *own)
    for axis in spatial:
        sums.unroll(axis)
    sums.vectorize(last)
