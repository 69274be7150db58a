"""SwiGLU over an MoE layer's live rows, quantized to int8 with one scale for each row."""

from functools import partial
from typing import NamedTuple

import torch

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, HALF, NAMES
from ..core.operator import Binding, Operator
from ..core.registry import declare
from ..core.spec import Kernel
from ..core.tolerance import Close, Codes, Tolerance
from .row_kernels import RowArgs, row_variants
from .rules import likely_rows

_DEAD_ROWS = 3
_INDEX_DTYPES = (torch.int32, torch.int64)


class SwigluQuant(NamedTuple):
    m: int
    """The live rows."""
    k: int
    """The width of the output, which is half that of the input."""
    need_quant: bool = True
    dtype: str = "bf16"


def _first_rows(problem: SwigluQuant, args: RowArgs, rows: int) -> None:
    gate, up = args.x[:rows].float().split(problem.k, dim=1)
    y = torch.nn.functional.silu(gate) * up
    if problem.need_quant:
        args.s[:rows] = scales = y.abs().amax(1) / 127
        args.q[:rows] = (y / torch.where(scales > 0, scales, 1.0)[:, None]).round_().clamp_(-128, 127)
    else:
        args.s[:rows].fill_(1.0)
        args.q[:rows] = y


def _reference(problem: SwigluQuant, args: RowArgs) -> None:
    _first_rows(problem, args, len(args.x) if args.counts is None else max(int(args.counts.sum()), 0))


def _make_args(problem: SwigluQuant, draw: Draw) -> RowArgs:
    rows, dtype = problem.m + _DEAD_ROWS, DTYPES[problem.dtype]
    return RowArgs(
        draw.normal((rows, 2 * problem.k), dtype),
        draw.empty((rows, problem.k), torch.int8 if problem.need_quant else dtype),
        draw.empty((rows,), torch.float32),
        draw.computed((1,), torch.int64, lambda: torch.tensor(problem.m)),
    )


def _outputs(problem: SwigluQuant) -> dict[str, Tolerance]:
    step = torch.finfo(DTYPES[problem.dtype]).eps
    return {"q": Codes(0.005) if problem.need_quant else Close(step / 4, step), "s": Close(1e-5, 1e-5)}


SWIGLU_QUANT = declare(
    Kernel(
        name="swiglu_quant",
        summary="SwiGLU over the live rows, then int8 codes with a scale for each row",
        operators={"swiglu_quant": {}},
        problem=SwigluQuant,
        batch="m",
        sizes=("k",),
        incidental=("dtype",),
        choices={"dtype": ("bf16", "fp16")},
        variants=row_variants(lambda problem: True, has_dead_rows=True),
        make_args=_make_args,
        reference=_reference,
        outputs=_outputs,
        cost=lambda problem: Cost(problem.m * (problem.k * (5 if problem.need_quant else 6) + 4)),
        peers={"torch": lambda problem, args: partial(_first_rows, problem, args, problem.m)},
        examples=(
            SwigluQuant(9, 384),
            SwigluQuant(5, 37, need_quant=False),
            SwigluQuant(2, 8200, dtype="fp16"),
            SwigluQuant(1, 8200, need_quant=False, dtype="fp16"),
        ),
        usual=tuple(SwigluQuant(m, k) for k in (2048, 1536) for m in (16, 512, 8192)),
    )
)


def _bind(
    call: Binding,
    x: torch.Tensor,
    group_list: torch.Tensor,
    group_list_type: int,
    need_quant: bool,
    expected_rows: int | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, width = checks.tensor("x", x, HALF, ("S", "2H"))
    if width == 0 or width % 2:
        raise ValueError(f"x must have a positive, even number of columns, got shape {list(x.shape)}")
    checks.tensor("group_list", group_list, None, ("E",))
    checks.one_of("the dtype of group_list", group_list.dtype, _INDEX_DTYPES)
    checks.one_of("group_list_type", group_list_type, (0, 1))
    out = call.empty((rows, width // 2), torch.int8 if need_quant else x.dtype)
    scale = call.empty((rows,), torch.float32)
    problem = SwigluQuant(likely_rows(expected_rows, rows), width // 2, bool(need_quant), NAMES[x.dtype])
    call.run(SWIGLU_QUANT, problem, RowArgs(x, out, scale, group_list if group_list_type else group_list[-1:]))
    return out, scale


_operator = Operator(
    "swiglu_quant",
    "(Tensor x, Tensor group_list, int group_list_type, bool need_quant, SymInt? expected_rows) -> (Tensor, Tensor)",
    _bind,
)


def swiglu_quant(
    x: torch.Tensor,
    group_list: torch.Tensor,
    group_list_type: int,
    need_quant: bool = True,
    *,
    expected_rows: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Computes `y = silu(x[:, :H]) · x[:, H:]` in fp32 for the live rows, and quantizes each to int8.

    A row's scale is `max |y| / 127`, and its codes are `y / scale`, rounded to nearest. An all-zero row gets the
    scale 0 and codes of 0. Rows after the live ones are not read, and their outputs are unspecified.

    Args:
        x: fp16 or bf16 `[S, 2H]`.
        group_list: int32 or int64 `[E]`. It sets only the number of live rows, which is capped at `S`.
        group_list_type: 0 if `group_list` holds running totals, 1 if it holds counts.
        need_quant: If false, the first result is `y` in the dtype of `x`, and the scales mean nothing.
        expected_rows: About how many rows are live. It affects only speed.

    Returns:
        The codes, int8 `[S, H]`, and the scales, fp32 `[S]`.
    """
    return _operator(x, group_list, group_list_type, need_quant, expected_rows)
