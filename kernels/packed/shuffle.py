"""GPTQ's load-time reordering of rows, and of the values within words."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.matrix import Matrix, at, matrix
from ..core.operator import Binding, Operator
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel, Variant
from ..core.tolerance import exact
from ..formats.gptq import WIDTHS, draw_words, pack_rows, unpack_rows
from ..gemm.weights.gptq import bits_from


class ShuffleProblem(NamedTuple):
    k: int
    n: int
    bits: int = 4
    act_order: bool = False


class ShuffleArgs(NamedTuple):
    weight: torch.Tensor
    perm: torch.Tensor | None


@triton.jit
def _copy_kernel(source: Matrix, copy: Matrix, N: tl.tensor, BLOCK_N: tl.constexpr, PDL: tl.constexpr) -> None:
    await_inputs(PDL)
    row = tl.program_id(0) // tl.cdiv(N, BLOCK_N)
    offs_n = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    tl.store(at(copy, 0, row, offs_n), tl.load(at(source, 0, row, offs_n), offs_n < N), offs_n < N)


@triton.jit
def _shuffled_bits(codes: tl.tensor, i: tl.tensor, WORD: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """What value `i` of a unit of 32 puts into the unit's word `WORD`."""
    PER_WORD: tl.constexpr = 16 // BITS * 2
    place = i % PER_WORD
    shift = 8 * place if BITS == 8 else place // 2 * BITS + place % 2 * 16
    bits = tl.where(i // PER_WORD == WORD, codes << shift, 0)
    if BITS == 3:
        bits = tl.where(i >= 30, (codes >> WORD & 1) << (15 + i % 2 * 16), bits)
    return bits


@triton.jit
def _shuffle_kernel(
    source: Matrix,  # [K·BITS/32, N]; without `perm`, the same memory as `out`
    out: Matrix,
    perm: Matrix,  # [K]
    N: tl.tensor,
    tiles: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    i = tl.arange(0, 32)[:, None]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        unit = tl.cast(tile // tl.cdiv(N, BLOCK_N), tl.int64)
        offs_n = (tile % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)
        k = unit * 32 + i
        if perm is not None:
            k = tl.load(at(perm, 0, 0, k)).to(tl.int64)
        shift = (k * BITS % 32).to(tl.int32)
        sources = at(source, 0, k * BITS // 32, offs_n[None, :])
        live = (offs_n < N)[None, :]
        if BITS == 3:
            codes = bits_from(tl.load(sources, live), tl.load(sources + source.stride_row, live & (shift > 29)), shift)
        else:
            codes = tl.load(sources, live) >> shift
        codes &= (1 << BITS) - 1
        tl.debug_barrier()  # The unit is about to be overwritten.
        for word in tl.static_range(BITS):
            words = tl.sum(_shuffled_bits(codes, i, word, BITS), 0)
            tl.store(at(out, 0, unit * BITS + word, offs_n), words, offs_n < N)


def _plan(plan: Plan, problem: ShuffleProblem, args: ShuffleArgs, config: Config) -> None:
    source, block_n = args.weight, config["BLOCK_N"]
    blocks = triton.cdiv(problem.n, block_n)
    if args.perm is not None:
        source = plan.empty(args.weight.shape, torch.int32)
        plan.launch(_copy_kernel, (len(source) * blocks,), matrix(args.weight), matrix(source), problem.n, block_n)
    tiles = problem.k // 32 * blocks
    plan.launch(
        _shuffle_kernel,
        (plan.device.programs(tiles, config["programs_per_sm"]),),
        *(matrix(source), matrix(args.weight), matrix(args.perm), problem.n, tiles, problem.bits, block_n),
        num_warps=config["num_warps"],
    )


def _check_problem(problem: ShuffleProblem) -> None:
    if problem.k % 32:
        raise ValueError(f"k must be a multiple of 32, got {problem.k}")


def _make_args(problem: ShuffleProblem, draw: Draw) -> ShuffleArgs:
    weight = draw_words(draw, (problem.k // 32 * problem.bits, problem.n))
    return ShuffleArgs(weight, draw.permutation(problem.k, torch.int32) if problem.act_order else None)


def _reference(problem: ShuffleProblem, args: ShuffleArgs) -> None:
    codes = unpack_rows(args.weight, problem.bits)
    args.weight.copy_(pack_rows(codes if args.perm is None else codes[args.perm], problem.bits, shuffled=True))


GPTQ_SHUFFLE = declare(
    Kernel(
        name="gptq_shuffle",
        summary="A GPTQ weight, reordered in place, at load time",
        operators={"gptq_shuffle": {}},
        problem=ShuffleProblem,
        batch=None,
        sizes=("k", "n"),
        choices={"bits": WIDTHS},
        check_problem=_check_problem,
        variants=(
            Variant(
                name="triton",
                knobs={"BLOCK_N": (128, 256), "num_warps": (1, 2, 4), "programs_per_sm": (0, 8, 16)},
                plan=_plan,
                heuristic=lambda problem, device: {"BLOCK_N": 256, "num_warps": 2, "programs_per_sm": 0},
                promising=lambda problem, config, device: config["BLOCK_N"] <= 128 * config["num_warps"],
            ),
        ),
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: {"weight": exact},
        in_place=("weight",),
        cost=lambda problem: Cost(problem.k * problem.n * problem.bits // 4),
        examples=(
            ShuffleProblem(64, 136),
            ShuffleProblem(64, 48, bits=2, act_order=True),
            ShuffleProblem(96, 32, bits=3),
            ShuffleProblem(64, 160, bits=3, act_order=True),
            ShuffleProblem(64, 20, bits=8, act_order=True),
        ),
        usual=(ShuffleProblem(14336, 4096), ShuffleProblem(14336, 4096, act_order=True)),
    )
)


def index_or_none(index: Any) -> Any:
    """Upstream passes a `meta` or an empty tensor, on any device, for an absent index. This makes those None."""
    return None if isinstance(index, torch.Tensor) and (index.is_meta or index.numel() == 0) else index


def _bind(binding: Binding, q_weight: torch.Tensor, q_perm: torch.Tensor | None, bit: int) -> None:
    checks.integer("bit", bit)
    checks.one_of("bit", bit, WIDTHS)
    rows, n = checks.tensor("q_weight", q_weight, torch.int32, ("K·bit/32", "N"))
    if rows % bit:
        raise ValueError(f"q_weight must have a multiple of {bit} rows, which hold 32 values a column, got {rows}")
    k = rows // bit * 32
    if q_perm is not None:
        checks.tensor("q_perm", q_perm, torch.int32, (k,))
    binding.run(GPTQ_SHUFFLE, ShuffleProblem(k, n, bit, q_perm is not None), ShuffleArgs(q_weight, q_perm))


_GPTQ_SHUFFLE = Operator("gptq_shuffle", "(Tensor(a!) q_weight, Tensor? q_perm, int bit) -> ()", _bind)


def gptq_shuffle(q_weight: torch.Tensor, q_perm: torch.Tensor | None, bit: int) -> None:
    """Rewrites a GPTQ weight, int32 `[K·bit/32, N]`, in place for `gptq_gemm` with `use_shuffle`. Call it only once.

    With `q_perm`, int32 `[K]`, row `k` first becomes row `q_perm[k]`; for act-order pass `argsort(g_idx)`.
    None, an empty tensor or a `meta` one means no permutation. Then, at 2, 3 and 4 bits, even rows move to the low half
    of each word and odd rows to the high half.

    Workspace: a copy of the weight with a `q_perm`.
    """
    _GPTQ_SHUFFLE(q_weight, index_or_none(q_perm), bit)
