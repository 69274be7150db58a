"""The Gluon product's budgets of shared memory and registers, and its launch."""

from typing import NamedTuple

import triton

from ...core.hopper import descriptor
from ...core.plan import Plan, Unsupported, fits_tma
from ...core.spec import Config
from ...formats.fp8 import BLOCK
from ...gemm.operands import Groups, Operands, Shape
from ...gemm.ring import PRODUCER_REGISTERS, STEP_BYTES
from ...gemm.schedule import Schedule, scale_strides
from ...gemm.tile_order import SWAP_BELOW
from .kernel import hopper_product_kernel

SHARED_BYTES = 227 * 1024
_CHUNK_BYTES = 64 * 64 * 2
_BLOCKWISE = Groups(1, BLOCK, BLOCK, BLOCK)


class Budget(NamedTuple):
    consumers: int
    staging: int
    """Runs of 64 output columns that each consumer can have on their way out. 0 for swapped tiles, which need none."""
    shared: int
    registers: int
    """Of each thread at launch, before the producer hands its spare ones over."""

    @classmethod
    def of(cls, shape: Shape, config: Config) -> "Budget":
        block_m, block_n = config["BLOCK_M"], config["BLOCK_N"]
        swapped = block_m < SWAP_BELOW.value
        left, width = (block_n, block_m) if swapped else (block_m, block_n)
        consumers = 1 if left == 64 else 2
        scales = 4 * (max(block_m, 32) + 32) if shape.segment else 8
        # The last term is for moving the epilogue's column scales between threads.
        shared = config["num_stages"] * ((block_m + block_n) * STEP_BYTES.value + scales + 16) + 128
        shared += 0 if shape.segment else consumers * 4 * max(width, 64)
        staging = 0 if swapped else min(block_m * block_n // (consumers * 64 * 64), 4)
        while staging > 1 and shared + consumers * staging * _CHUNK_BYTES > SHARED_BYTES:
            staging //= 2
        # Small tiles take few registers, so that the next launch's programs fit beside them and start early.
        registers = 80 if swapped else 128 if consumers == 1 else 168
        return cls(consumers, staging, shared + consumers * staging * _CHUNK_BYTES, registers)

    @property
    def consumer_registers(self) -> int:
        return ((self.consumers + 1) * self.registers - PRODUCER_REGISTERS.value) // self.consumers // 8 * 8

    @property
    def programs_per_sm(self) -> int:
        return min((SHARED_BYTES + 1024) // (self.shared + 1024), 512 // ((self.consumers + 1) * self.registers))


def require_readable(args: Operands) -> None:
    if args.bias_rows is not None:
        raise Unsupported("the bias must not have row factors")
    if args.a.dim() != 2 or not (fits_tma(args.a) and fits_tma(args.b)):
        raise Unsupported("the operands must have aligned, contiguous rows")
    if args.out.stride(1) != 1:
        raise Unsupported("the output must have contiguous rows")
    if args.groups is not None:
        scales = (args.scale_a, args.scale_b)
        spans = [
            size * stride
            for each in scales
            if each is not None
            for size, stride in zip(each.shape, each.stride(), strict=True)
        ]
        if args.groups != _BLOCKWISE or max(spans) >= 2**30:
            raise Unsupported("scale groups must be 1 × 128 and 128 × 128")


def plan_hopper(plan: Plan, problem: object, args: Operands, config: Config) -> None:
    require_readable(args)
    shape = Shape.of(args)
    budget = Budget.of(shape, config)
    if budget.staging and not (fits_tma(args.out) and args.out.element_size() == 2):
        raise Unsupported("the output must have aligned rows of 16-bit values")
    # Each chunk costs two barriers and a fence, so they are as wide as the buffers allow.
    chunk_width = min(config["BLOCK_N"], 64 * budget.staging, 128)
    block_k = STEP_BYTES.value // shape.dtype.itemsize
    schedule = Schedule.of(plan, args, config, triton.cdiv(shape.k, block_k), one_binary=True)
    plan.launch(
        hopper_product_kernel,
        (schedule.programs,),
        descriptor(args.a, config["BLOCK_M"], block_k),
        descriptor(args.b, config["BLOCK_N"], block_k),
        descriptor(args.out, 64, chunk_width) if budget.staging else None,
        *(args.b, args.out, args.scale_a, args.scale_b, args.bias),
        *(schedule.partials, schedule.counters),
        *(shape.m, shape.n, shape.k, args.b.stride(0), args.out.stride(0)),
        *(*scale_strides(args.scale_a), *scale_strides(args.scale_b)),
        scale_strides(args.bias)[0],
        shape.tiles(config["BLOCK_M"], config["BLOCK_N"]) * schedule.splits,
        *(schedule.splits, schedule.steps_per_split, config["band"], schedule.prefetch_bytes),
        int(config["admit"] == "late"),
        PROMOTE=shape.promotes(config["split_k"]),
        BLOCKWISE=args.groups is not None,
        STAGES=config["num_stages"],
        STAGING=budget.staging and 64 * budget.staging // chunk_width,
        CONSUMERS=budget.consumers,
        CONSUMER_REGISTERS=budget.consumer_registers,
        num_warps=4,
        maxnreg=budget.registers,
        paired=schedule.paired,
    )
