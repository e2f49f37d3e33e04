"""Chooses the template for a workload on a GPU."""

from tilewright.kernels.gpu.attention import Attention
from tilewright.kernels.gpu.general import Channelwise, Pointwise, Stages
from tilewright.kernels.gpu.products import Subgroups, TensorCores, Tiles
from tilewright.kernels.gpu.reductions import Reduce, Rows
from tilewright.kernels.pointwise import is_at_most
from tilewright.kernels.product import Product
from tilewright.kernels.workload import Template, Workload
from tilewright.loops import index
from tilewright.operators import attention, quantisation, reductions, windows
from tilewright.operators.operator import Kind

_LEAST_SHARED_BYTES = 16 << 10
_FEW_ROWS = 2
_LARGE_WINDOW = 36


def default_gpu_template(workload: Workload, *, in_halves: bool) -> Template:
    if workload.operator.kind is not Kind.ANCHOR:
        return Pointwise()
    is_empty = any(0 in tensor.shape for tensor in (workload.anchor, *workload.operands))
    if is_empty or workload.gpu.shared_bytes < _LEAST_SHARED_BYTES:
        return Stages()
    return _for_anchor(workload, in_halves) or Stages()


def _for_anchor(workload: Workload, in_halves: bool) -> Template | None:
    match workload.operator:
        case windows.convolution:
            if windows.is_depthwise(workload.operands[1].shape, workload.attributes["groups"]):
                return Channelwise()
            return _for_product(workload, in_halves)
        case windows.pool:
            is_small = is_at_most(index.product(workload.attributes["window"].shape), _LARGE_WINDOW)
            return Channelwise() if is_small else Reduce.default(workload)
        case reductions.matmul:
            if is_at_most(Product.of(workload).rows, _FEW_ROWS):
                return Reduce.default(workload)
            return _for_product(workload, in_halves)
        case quantisation.coded_matmul:
            return _for_product(workload, in_halves)
        case attention.attention:
            return Attention.default(workload)
        case reductions.reduce | reductions.locate if workload.anchor.op.reducer:
            return Reduce.default(workload)
        case (
            reductions.softmax
            | reductions.log_softmax
            | reductions.layer_norm
            | reductions.rms_norm
        ):
            return Rows.default(workload)
    return None


def _for_product(workload: Workload, in_halves: bool) -> Template | None:
    gpu, is_single = workload.gpu, workload.anchor.dtype == "float32"
    if is_single and (in_halves or "rounded_to" in workload.attributes):
        return TensorCores.default(workload) or Tiles.default(workload)
    if is_single and gpu.kind == "opencl" and gpu.subgroup_size:
        return Subgroups.default(workload)
    return Tiles.default(workload)


def candidate_gpu_templates(workload: Workload, *, in_halves: bool) -> list[Template]:
    """What the tuner may try: the settings of each method that can do the work."""
    method = type(default_gpu_template(workload, in_halves=in_halves))
    others = Tiles.candidates(workload) if method is Subgroups else ()
    return [*method.candidates(workload), *others]
