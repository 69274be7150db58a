"""The kernel: it lays out shared memory, and starts the producer and the consumers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from ...gemm.ring import PRODUCER_REGISTERS, init_barriers
from ...gemm.wgmma import FIRST, SECOND
from .consumer import consume
from .producer import produce


@gluon.jit(
    do_not_specialize=[
        *("M", "N", "K", "stride_bn", "stride_om", "stride_sam", "stride_sak", "stride_sbn", "stride_sbk"),
        *("stride_bias", "units", "splits", "steps_per_split", "band", "prefetch_bytes", "admits_late"),
    ],
    do_not_specialize_on_alignment=["scale_a_ptr", "scale_b_ptr", "bias_ptr", "out_ptr"],
)
def hopper_product_kernel(
    a_tma: tma.tensor_descriptor,  # [M, K]
    b_tma: tma.tensor_descriptor,  # [N, K]
    out_tma: tma.tensor_descriptor,  # [M, N]
    b_ptr: gl.tensor,
    out_ptr: gl.tensor,
    scale_a_ptr: gl.tensor,
    scale_b_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    partials_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    stride_bn: gl.tensor,
    stride_om: gl.tensor,
    stride_sam: gl.tensor,
    stride_sak: gl.tensor,
    stride_sbn: gl.tensor,
    stride_sbk: gl.tensor,
    stride_bias: gl.tensor,
    units: gl.tensor,
    splits: gl.tensor,
    steps_per_split: gl.tensor,
    band: gl.tensor,
    prefetch_bytes: gl.tensor,
    admits_late: gl.tensor,
    PROMOTE: gl.constexpr,
    BLOCKWISE: gl.constexpr,
    STAGES: gl.constexpr,
    STAGING: gl.constexpr,
    CONSUMERS: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = a_tma.block_type.shape[0]
    BLOCK_N: gl.constexpr = b_tma.block_type.shape[0]
    BLOCK_K: gl.constexpr = a_tma.block_type.shape[1]
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    work = (M, N, units, gl.cdiv(K, BLOCK_K), 1 if partials_ptr is None else splits, steps_per_split, band)

    a_ring = gl.allocate_shared_memory(a_tma.dtype, [STAGES, BLOCK_M, BLOCK_K], a_tma.layout)
    b_ring = gl.allocate_shared_memory(b_tma.dtype, [STAGES, BLOCK_N, BLOCK_K], b_tma.layout)
    scale_a_ring = gl.allocate_shared_memory(gl.float32, [STAGES, max(BLOCK_M, 32) if BLOCKWISE else 1], PLAIN)
    scale_b_ring = gl.allocate_shared_memory(gl.float32, [STAGES, 32 if BLOCKWISE else 1], PLAIN)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    ring = (a_ring, b_ring, scale_a_ring, scale_b_ring, full, empty)
    init_barriers(ring, CONSUMERS, BLOCKWISE)
    scales = (scale_a_ptr, scale_b_ptr, stride_sam, stride_sak, stride_sbn, stride_sbk)
    vectors = (
        (None if BLOCKWISE else scale_a_ptr, stride_sam),
        (None if BLOCKWISE else scale_b_ptr, stride_sbn),
        (bias_ptr, stride_bias),
    )
    output = (out_tma, out_ptr, stride_om, partials_ptr, counters_ptr)
    if STAGING:
        staging = gl.allocate_shared_memory(out_tma.dtype, [STAGING] + out_tma.block_type.shape, out_tma.layout)
        other_staging = gl.allocate_shared_memory(out_tma.dtype, [STAGING] + out_tma.block_type.shape, out_tma.layout)
    else:
        staging, other_staging = full, full  # Unused: swapped tiles store straight from registers.
    weights = (b_ptr, stride_bn, K, prefetch_bytes)

    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (consume, (ring, weights, vectors, output, staging, work, FIRST, PROMOTE, BLOCKWISE, PDL)),
                (produce, (a_tma, b_tma, ring, scales, work, admits_late, BLOCKWISE, PDL)),
            ],
            [1],
            [PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (ring, weights, vectors, output, staging, work, FIRST, PROMOTE, BLOCKWISE, PDL)),
                (consume, (ring, weights, vectors, output, other_staging, work, SECOND, PROMOTE, BLOCKWISE, PDL)),
                (produce, (a_tma, b_tma, ring, scales, work, admits_late, BLOCKWISE, PDL)),
            ],
            [4, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )
