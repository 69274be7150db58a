"""The dense products' launches of the ring, and their budgets of shared memory and registers."""

from typing import NamedTuple

import torch
import triton

from ..core.hopper import descriptor
from ..core.plan import Descriptor, Plan, Unsupported, fits_tma
from ..core.spec import Config
from ..formats.fp8 import BLOCK
from ..gemm.dense import prefetch_share, product_of, scheduled
from ..gemm.grid import on_grid
from ..gemm.operands import Groups, Operands, Shape
from ..gemm.product import Output, Product
from ..gemm.ring.kernel import Roles, launch_ring
from ..gemm.ring.stages import STEP_BYTES
from ..gemm.split_k import can_split
from ..gemm.tile import SWAP_BELOW
from .folded import consume_folded
from .wide import consume_wide

SHARED_BYTES = 227 * 1024
FOLDED_BYTES = (SHARED_BYTES - 1024) // 2
"""Half an SM, so that the next launch's programs fit beside these and prefetch."""
_CHUNK_BYTES = 64 * 64 * 2


class Budget(NamedTuple):
    consumers: int
    staging: int
    """Runs of 64 output columns that each consumer can have on their way out. 0 for swapped tiles, which need none."""
    shared: int
    registers: int
    """Of each thread at launch, before the producer hands its spare ones over."""

    @classmethod
    def of(cls, shape: Shape, config: Config, gated: bool = False) -> "Budget":
        """`BLOCK_N` counts a tile's outputs, each of which has two rows of weights if `gated`."""
        block_m, block_n = config["BLOCK_M"], config["BLOCK_N"] * (1 + gated)
        swapped = block_m < SWAP_BELOW.value
        left, width = (block_n, block_m) if swapped else (block_m, block_n)
        consumers = 1 if left == 64 else 2
        scales = 4 * (max(block_m, 32) + 32) if shape.segment else 8
        # The last term is for moving the epilogue's column scales between threads.
        shared = config["num_stages"] * ((block_m + block_n) * STEP_BYTES.value + scales + 16) + 128
        shared += 0 if shape.segment else consumers * 4 * max(width, 64)
        staging = 0 if swapped else min(block_m * config["BLOCK_N"] // (consumers * 64 * 64), 4)
        while staging > 1 and shared + consumers * staging * _CHUNK_BYTES > SHARED_BYTES:
            staging //= 2
        # Small tiles take few registers, so that the next launch's programs fit beside them and start early.
        registers = 80 if swapped else 128 if consumers == 1 and width < 256 else 168
        return cls(consumers, staging, shared + consumers * staging * _CHUNK_BYTES, registers)

    @property
    def programs_per_sm(self) -> int:
        return min((SHARED_BYTES + 1024) // (self.shared + 1024), 512 // ((self.consumers + 1) * self.registers))


def _product_of(args: Operands, config: Config, block_m: int, block_k: int) -> Product:
    if args.a.dim() != 2 or not (fits_tma(args.a) and fits_tma(args.b)):
        raise Unsupported("the operands must have aligned, contiguous rows")
    if args.out.stride(1) != 1:
        raise Unsupported("the output must have contiguous rows")
    if args.groups not in (None, Groups(1, BLOCK, BLOCK, BLOCK)):
        raise Unsupported("scale groups must be 1 × 128 and 128 × 128")
    return product_of(args, block_m, config["BLOCK_N"], block_k)._replace(admits_late=int(config["admit"] == "late"))


def _storing_by_tma(product: Product, roles: Roles, staging: int) -> tuple[Product, Roles]:
    """Other outputs are stored from registers."""
    out = product.out.matrix.ptr
    if not (staging and fits_tma(out) and out.element_size() == 2):
        return product, roles
    # Each chunk costs two barriers and a fence, so they are as wide as the buffers allow.
    chunk = min(product.BLOCK_N, 64 * staging, 128)
    product = product._replace(out=product.out._replace(descriptor=descriptor(out, 64, chunk)))
    return product, roles._replace(STAGING=64 * staging // chunk, CHUNK=chunk)


def plan_wide(plan: Plan, problem: object, args: Operands, config: Config) -> None:
    budget = Budget.of(Shape.of(args), config)
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], STEP_BYTES.value // args.a.element_size()
    product = _product_of(args, config, block_m, block_k)
    product = product.by_tma((descriptor(args.a, block_m, block_k),), (descriptor(args.b, block_n, block_k),))
    roles = Roles(consume_wide, config["num_stages"], budget.registers, budget.consumers)
    product, roles = _storing_by_tma(product, roles, budget.staging)
    steps = triton.cdiv(product.K, block_k)
    product, launch = scheduled(plan, product, args, config, steps, spare=can_split(block_m, block_n))
    launch_ring(plan, product, roles=roles, **launch)


def plan_gated(plan: Plan, args: Operands, out: Output, config: Config) -> None:
    """`out` gets SiLU of the first half of the product's columns, times the second half."""
    if not fits_tma(out.matrix.ptr):
        raise Unsupported("the output must have aligned, contiguous rows")
    budget = Budget.of(Shape.of(args), config, gated=True)
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], STEP_BYTES.value // args.a.element_size()
    product = _product_of(args, config, block_m, block_k)
    halves = descriptor(args.b.unflatten(0, (2, -1)), 2, block_n, block_k)
    product = product.by_tma((descriptor(args.a, block_m, block_k),), (halves,))
    epilogue = product.epilogue._replace(ACTIVATION="silu", GATED=True)
    roles = Roles(consume_wide, config["num_stages"], budget.registers, budget.consumers)
    product, roles = _storing_by_tma(
        product._replace(epilogue=epilogue, out=out, N=product.N // 2), roles, budget.staging
    )
    schedule = config | {"split_k": 1, "programs_per_sm": budget.programs_per_sm}
    product, launch = scheduled(plan, product, args, schedule, triton.cdiv(product.K, block_k))
    launch_ring(plan, product, roles=roles, **launch)


def _by_slice(operand: torch.Tensor, folds: int, rows: int) -> tuple[Descriptor]:
    width = STEP_BYTES.value // operand.element_size()
    return (descriptor(operand.unflatten(1, (-1, width)).transpose(0, 1), folds, rows, width),)


def plan_folded(plan: Plan, problem: object, args: Operands, config: Config) -> None:
    shape, folds = Shape.of(args), 64 // config["BLOCK_N"]
    # The producer copies one scale with each of its threads.
    block_m = min(max(triton.next_power_of_2(shape.m), 32 // folds), config["BLOCK_N"])
    product = _product_of(args, config, block_m, folds * STEP_BYTES.value // shape.dtype.itemsize)
    product = product.by_tma(_by_slice(args.a, folds, block_m), _by_slice(args.b, folds, product.BLOCK_N))
    product = on_grid(plan, product, triton.cdiv(shape.k, product.BLOCK_K), band=None if shape.m <= block_m else 8)
    stage_bytes = (64 + folds * block_m) * STEP_BYTES.value + (8 * folds * block_m if shape.segment else 0)
    other_bytes = 4 * 64 * block_m + 256  # For adding up the folds, and the barriers.
    roles = Roles(consume_folded, STAGES=(FOLDED_BYTES - other_bytes) // stage_bytes, REGISTERS=80)
    product = product._replace(prefetch_bytes=prefetch_share(args, config, shape.n))
    launch_ring(plan, product, product.tiles.units, roles)
