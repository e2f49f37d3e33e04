"""How CUDA C and OpenCL C differ. Each is a table of spellings, and a prelude of helpers."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True)
class Dialect:
    suffix: str
    header: str  # of a kernel, before its name
    subgroup_header: str  # before that, where the block is one subgroup
    pointer: str
    # OpenCL can pass only whole buffers, so each comes with the offset of its first byte.
    has_offsets: bool
    shared: str
    block_index: str
    thread_index: str
    subgroup_index: str
    barrier: str
    vector_copy: str
    single_suffix: str  # of the C library's functions of float32
    reinterpret: str
    calls: Mapping[str, str]

    @property
    def prelude(self) -> str:
        file = resources.files(__package__).joinpath(f"prelude{self.suffix}")
        return file.read_text(encoding="utf-8")


CUDA = Dialect(
    suffix=".cu",
    # Unless told that one block may fill a unit, ptxas spills registers to fit another one in.
    header='extern "C" __global__ void __launch_bounds__({threads}, 1)',
    subgroup_header="",
    pointer="{type}* __restrict__",
    has_offsets=False,
    shared="__shared__ ",
    block_index="blockIdx.{letter}",
    thread_index="threadIdx.{letter}",
    subgroup_index="threadIdx.x",
    barrier="__syncthreads();",
    vector_copy="copy<{lanes}>({destination}, {source});",
    single_suffix="f",
    reinterpret="reinterpret<{type}>({value})",
    calls={"shuffle": "__shfl_sync(0xffffffff, {}, {})"},
)

OPENCL = Dialect(
    suffix=".cl",
    header="__kernel __attribute__((reqd_work_group_size({x}, {y}, {z}))) void",
    subgroup_header="__attribute__((intel_reqd_sub_group_size({threads})))\n",
    pointer="__global {type}* restrict",
    has_offsets=True,
    shared="__local ",
    block_index="get_group_id({number})",
    thread_index="get_local_id({number})",
    subgroup_index="get_sub_group_local_id()",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    vector_copy="vstore{lanes}(vload{lanes}(0, {source}), 0, {destination});",
    single_suffix="",
    reinterpret="as_{type}({value})",
    calls={
        "shuffle": "intel_sub_group_shuffle({}, {})",
        "block_read": "as_float(intel_sub_group_block_read((const __global uint*)&{}))",
    },
)
