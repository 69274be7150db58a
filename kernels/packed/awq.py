"""AWQ weights, unpacked to half."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, HALF, NAMES
from ..core.matrix import Matrix, at, matrix
from ..core.numerics import cast, widen
from ..core.operator import Binding, Operator
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel, Variant
from ..core.tolerance import exact
from ..formats.awq import unpack_awq
from ..formats.gptq import draw_words, group_size


class AwqProblem(NamedTuple):
    k: int
    n: int
    group: int = 128
    dtype: str = "fp16"


class AwqArgs(NamedTuple):
    qweight: torch.Tensor
    scales: torch.Tensor
    qzeros: torch.Tensor
    out: torch.Tensor


@triton.jit
def _codes(words: tl.tensor) -> tl.tensor:
    """`[rows, N/8]` to fp32 `[rows, N]`, each 2^23 above its code: setting mantissa bits is quicker than converting."""
    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12))
    codes = tl.join(pairs, pairs >> 16).reshape(words.shape[0], words.shape[1] * 8)
    return (codes & 15 | 0x4B000000).to(tl.float32, bitcast=True)


# Loading one word a thread leaves that thread with the 16 bytes that it stores, so nothing moves between threads.
@triton.jit
def _dequantize_kernel(
    qweight: Matrix,  # [K, N/8]
    scales: Matrix,  # [K/group, N]
    qzeros: Matrix,  # [K/group, N/8]
    out_ptr: tl.tensor,  # [K, N], contiguous
    K: tl.tensor,
    words: tl.tensor,
    group: tl.tensor,
    ONE_GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    N = words * 8
    blocks = tl.cdiv(N, BLOCK_N)
    for tile in tl.range(tl.program_id(0), tl.cdiv(K, BLOCK_K) * blocks, tl.num_programs(0), num_stages=STAGES):
        offs_k = (tile // blocks * BLOCK_K + tl.arange(0, BLOCK_K))[:, None]
        offs_n = (tile % blocks * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
        offs_w = (tile % blocks * (BLOCK_N // 8) + tl.arange(0, BLOCK_N // 8))[None, :]
        groups = tl.cast((tile // blocks * BLOCK_K if ONE_GROUP else tl.minimum(offs_k, K - 1)) // group, tl.int64)
        codes = _codes(tl.load(at(qweight, 0, offs_k, offs_w), (offs_k < K) & (offs_w < words)))
        zeros = _codes(tl.load(at(qzeros, 0, groups, offs_w), offs_w < words))
        scale = tl.load(at(scales, 0, groups, offs_n), offs_n < N)
        weights = cast((codes - zeros) * widen(scale), scale.dtype)
        tl.store(out_ptr + offs_k.to(tl.int64) * N + offs_n, weights, (offs_k < K) & (offs_n < N))


def _plan(plan: Plan, problem: AwqProblem, args: AwqArgs, config: Config) -> None:
    k, n, group, _ = problem
    block_k, block_n = config["BLOCK_K"], config["BLOCK_N"]
    tiles = triton.cdiv(k, block_k) * triton.cdiv(n, block_n)
    plan.launch(
        _dequantize_kernel,
        (plan.device.programs(tiles, config["programs_per_sm"]),),
        *(matrix(args.qweight, varying=True), matrix(args.scales), matrix(args.qzeros, varying=True)),
        *(args.out, k, n // 8, group, group % block_k == 0, block_k, block_n, config["num_stages"]),
        num_warps=config["BLOCK_N"] // 256,
    )


def _check_problem(problem: AwqProblem) -> None:
    if problem.n % 8:
        raise ValueError(f"n must be a multiple of 8, got {problem.n}")
    if problem.group < 1 or problem.k % problem.group:
        raise ValueError(f"group must divide k={problem.k}, got {problem.group}")


def _make_args(problem: AwqProblem, draw: Draw) -> AwqArgs:
    k, n, group, dtype = problem
    scales = draw.uniform((k // group, n), DTYPES[dtype], 0.002, 0.02)
    return AwqArgs(
        draw_words(draw, (k, n // 8)), scales, draw_words(draw, (k // group, n // 8)), draw.empty((k, n), scales.dtype)
    )


def _reference(problem: AwqProblem, args: AwqArgs) -> None:
    groups = torch.arange(problem.k, device=args.out.device) // problem.group
    args.out.copy_((unpack_awq(args.qweight) - unpack_awq(args.qzeros)[groups]) * args.scales.float()[groups])


AWQ_DEQUANTIZE = declare(
    Kernel(
        name="awq_dequantize",
        summary="An AWQ weight, unpacked to fp16 or bf16",
        operators={"awq_dequantize": {}},
        problem=AwqProblem,
        batch=None,
        sizes=("k", "n"),
        incidental=("dtype",),
        choices={"dtype": ("fp16", "bf16")},
        check_problem=_check_problem,
        variants=(
            Variant(
                name="triton",
                knobs={
                    "BLOCK_K": (1, 2, 4, 8, 16),
                    "BLOCK_N": (512, 1024, 2048),
                    "num_stages": (1, 3),
                    "programs_per_sm": (0, 4, 8),
                },
                plan=_plan,
                heuristic=lambda problem, device: {
                    "BLOCK_K": 4,
                    "BLOCK_N": 1024,
                    "num_stages": 1,
                    "programs_per_sm": 0,
                },
                # On an H100 no persistent grid came within 3% of these.
                shortlist=lambda problem, device: {"BLOCK_K": (2, 4, 16), "num_stages": (1,), "programs_per_sm": (0,)},
            ),
        ),
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: {"out": exact},
        cost=lambda problem: Cost((problem.k + problem.k // problem.group) * problem.n * 5 // 2),
        peers={"torch, eager": lambda problem, args: lambda: _reference(problem, args)},
        examples=(AwqProblem(32, 72, 16), AwqProblem(9, 1048, 3, "bf16")),
        usual=(AwqProblem(14336, 4096),),
    )
)


def _bind(binding: Binding, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor) -> torch.Tensor:
    k, words = checks.tensor("qweight", qweight, torch.int32, ("K", "N/8"))
    groups, n = checks.tensor("scales", scales, HALF, ("G", words * 8))
    checks.tensor("qzeros", qzeros, torch.int32, (groups, words))
    problem = AwqProblem(k, n, group_size("scales", groups, k), NAMES[scales.dtype])
    out = binding.empty((k, n), scales.dtype)
    binding.run(AWQ_DEQUANTIZE, problem, AwqArgs(qweight, scales, qzeros, out))
    return out


_AWQ_DEQUANTIZE = Operator("awq_dequantize", "(Tensor qweight, Tensor scales, Tensor qzeros) -> Tensor", _bind)


def awq_dequantize(qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor) -> torch.Tensor:
    """`out[k, n] = (q[k, n] − z[k // g, n]) · scales[k // g, n]`, rounded once to the dtype of `scales`.

    `qweight [K, N/8]` and `qzeros [G, N/8]` are int32; from its lowest nibble up, a word holds columns 0, 2, 4, 6, 1,
    3, 5, 7. `scales [G, N]` is fp16 or bf16, and `g = K / G`.
    """
    return _AWQ_DEQUANTIZE(qweight, scales, qzeros)
