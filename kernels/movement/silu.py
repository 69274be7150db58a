"""The step between a dense layer's two products, where the second takes its input unquantized."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, HALF, NAMES
from ..core.matrix import Matrix, at, load_floats, matrix
from ..core.numerics import cast
from ..core.operator import Binding, Operator
from ..core.overlap import admit_then_await
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel
from ..core.streaming import Stream, streaming_variant
from ..core.tolerance import Close
from ..gemm.activations import silu


class SiluMul(NamedTuple):
    m: int
    k: int
    """The width of the output."""
    dtype: str = "bf16"


class SiluArgs(NamedTuple):
    x: torch.Tensor
    out: torch.Tensor


@triton.jit(do_not_specialize=["m"])
def _silu_and_mul(
    gates: Matrix,
    ups: Matrix,
    out: Matrix,
    m: tl.tensor,
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EVICT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    admit_then_await(PDL)
    across = tl.cdiv(k, BLOCK_K)
    for tile in tl.range(tl.program_id(0), tl.cdiv(m, BLOCK_M) * across, tl.num_programs(0), num_stages=STAGES):
        rows = tile // across * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns = tile % across * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        live = (rows < m) & (columns < k)
        y = silu(load_floats(gates, 0, rows, columns, live, EVICT)) * load_floats(ups, 0, rows, columns, live, EVICT)
        tl.store(at(out, 0, rows, columns), cast(y, out.ptr.dtype.element_ty), live)


def _stream(problem: SiluMul) -> Stream:
    return Stream(problem.m, problem.k, element_bytes=4)


def _plan(plan: Plan, problem: SiluMul, args: SiluArgs, config: Config) -> None:
    m, k, stream = problem.m, problem.k, _stream(problem)
    rows, columns = stream.tile(config)
    tiles = triton.cdiv(m, rows) * triton.cdiv(k, columns)
    stream.launch(
        plan, _silu_and_mul, tiles, config, *map(matrix, (args.x[:, :k], args.x[:, k:], args.out)), m, k, rows, columns
    )


def _reference(problem: SiluMul, args: SiluArgs) -> None:
    args.out.copy_(F.silu(args.x[:, : problem.k].float()) * args.x[:, problem.k :])


def _make_args(problem: SiluMul, draw: Draw) -> SiluArgs:
    m, k, dtype = problem.m, problem.k, DTYPES[problem.dtype]
    return SiluArgs(draw.normal((m, 2 * k), dtype), draw.empty((m, k), dtype))


def _outputs(problem: SiluMul) -> dict[str, Close]:
    step = torch.finfo(DTYPES[problem.dtype]).eps
    return {"out": Close(step / 4, step)}


SILU_MUL = declare(
    Kernel(
        name="silu_mul",
        summary="SiLU of a row's first half, times its second",
        operators={"silu_and_mul": {}},
        problem=SiluMul,
        batch="m",
        sizes=("k",),
        incidental=("dtype",),
        choices={"dtype": ("bf16", "fp16")},
        variants=(streaming_variant("tiled", _plan, _stream),),
        make_args=_make_args,
        reference=_reference,
        outputs=_outputs,
        cost=lambda problem: Cost(6 * problem.m * problem.k),
        peers={"torch": lambda problem, args: partial(_reference, problem, args)},
        examples=(SiluMul(9, 384), SiluMul(3, 2101, "fp16")),
        usual=tuple(SiluMul(m, 14336) for m in (16, 512, 8192)),
    )
)


def _bind(call: Binding, input: torch.Tensor) -> torch.Tensor:
    x = checks.rows("input", input, HALF)
    m, width = x.shape
    if width % 2:
        raise ValueError(f"input must have an even number of columns, got shape {list(input.shape)}")
    k = width // 2
    out = call.empty((*input.shape[:-1], k), input.dtype)
    call.run(SILU_MUL, SiluMul(m, k, NAMES[input.dtype]), SiluArgs(x, out.view(m, k)))
    return out


OPERATOR = Operator("silu_and_mul", "(Tensor input) -> Tensor", _bind)


def silu_and_mul(input: torch.Tensor) -> torch.Tensor:
    """`silu(input[..., :H]) · input[..., H:]`, computed in fp32 and rounded once.

    `input` is fp16 or bf16: `[T, 2H]`, or contiguous `[..., 2H]`.
    """
    return OPERATOR(input)
