"""A gather of whole rows."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, NAMES
from ..core.operator import Binding, Operator
from ..core.overlap import await_inputs
from ..core.plan import ALIGNMENT, Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel
from ..core.streaming import Stream, streaming_variant
from ..core.tolerance import bits, exact

_DTYPES = {name: dtype for name, dtype in DTYPES.items() if dtype.itemsize <= 4}
_UNIT_BYTES = 2  # The knobs count in these, so that one config moves the same bytes in every dtype.


class ShuffleRows(NamedTuple):
    m: int
    """The rows of the output."""
    k: int
    dtype: str = "bf16"

    @property
    def row_bytes(self) -> int:
        return self.k * DTYPES[self.dtype].itemsize


class ShuffleArgs(NamedTuple):
    x: torch.Tensor
    sources: torch.Tensor
    out: torch.Tensor


@triton.jit(do_not_specialize=["m"], do_not_specialize_on_alignment=["sources_ptr"])
def _gather_rows(
    x_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    column_tiles: tl.tensor,
    k: tl.tensor,  # This and the row strides count vectors, which shows the compiler how rows are aligned.
    stride_xm: tl.tensor,
    stride_om: tl.tensor,
    stride_xk: tl.tensor,
    stride_ok: tl.tensor,
    stride_sources: tl.tensor,
    VECTOR: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EVICT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    tiles = tl.cdiv(m, BLOCK_M) * column_tiles
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        offs_m = tl.cast(tile // column_tiles, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        offs_k = tl.cast(tile % column_tiles, tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        inside = offs_k < tl.cast(k, tl.int64) * VECTOR
        sources = tl.load(sources_ptr + offs_m * stride_sources, offs_m < m, other=-1).to(tl.int64)
        x_pointers = x_ptr + sources * stride_xm * VECTOR + offs_k * stride_xk
        x = tl.load(x_pointers, (sources >= 0) & inside, other=0, eviction_policy=EVICT)
        out_pointers = out_ptr + offs_m * stride_om * VECTOR + offs_k * stride_ok
        tl.store(out_pointers, x, (offs_m < m) & inside, eviction_policy=EVICT)


def _stream(problem: ShuffleRows) -> Stream:
    return Stream(problem.m, triton.cdiv(problem.row_bytes, _UNIT_BYTES), _UNIT_BYTES)


def _plan(plan: Plan, problem: ShuffleRows, args: ShuffleArgs, config: Config) -> None:
    x, sources, out = args
    stream = _stream(problem)
    tile = stream.tile(config)
    block_k = triton.cdiv(tile.columns * _UNIT_BYTES, x.element_size())
    column_tiles = triton.cdiv(problem.k, block_k)
    lengths = problem.k, x.stride(0), out.stride(0)
    vector = math.gcd(ALIGNMENT // x.element_size(), *lengths)
    stream.launch(
        plan,
        _gather_rows,
        triton.cdiv(problem.m, tile.rows) * column_tiles,
        config,
        bits(x),
        sources,
        bits(out),
        problem.m,
        column_tiles,
        *(length // vector for length in lengths),
        x.stride(1),
        out.stride(1),
        sources.stride(0),
        VECTOR=vector,
        BLOCK_M=tile.rows,
        BLOCK_K=block_k,
    )


def _reference(problem: ShuffleRows, args: ShuffleArgs) -> None:
    present = args.sources >= 0
    bits(args.out).zero_()[present] = bits(args.x)[args.sources[present]]


def _index_select(problem: ShuffleRows, args: ShuffleArgs) -> Callable[[], object]:
    return partial(torch.index_select, bits(args.x), 0, args.sources.clamp(min=0), out=bits(args.out))


def _make_args(problem: ShuffleRows, draw: Draw) -> ShuffleArgs:
    m, k, dtype = problem.m, problem.k, DTYPES[problem.dtype]
    sources = draw.permutation(m, torch.int32)
    sources[2:3] = -1
    x = draw.integers((m, k * dtype.itemsize), torch.uint8, 0, 255).view(dtype)
    return ShuffleArgs(x, sources, draw.empty((m, k), dtype))


SHUFFLE_ROWS = declare(
    Kernel(
        name="shuffle_rows",
        summary="A gather of whole rows",
        operators={"shuffle_rows": {}},
        problem=ShuffleRows,
        batch="m",
        sizes=("k",),
        incidental=("dtype",),
        choices={"dtype": tuple(_DTYPES)},
        variants=(streaming_variant("tiled", _plan, _stream),),
        make_args=_make_args,
        reference=_reference,
        outputs=lambda problem: {"out": exact},
        cost=lambda problem: Cost(problem.m * (2 * problem.row_bytes + 4)),
        peers={"torch": _index_select},
        examples=(ShuffleRows(9, 1096), ShuffleRows(21, 56, "fp32"), ShuffleRows(5, 37, "fp8")),
        usual=(
            *(ShuffleRows(m, 7168) for m in (16, 512, 8192)),
            *(ShuffleRows(m, 56, "fp32") for m in (128, 8192)),
        ),
    )
)


def _bind(
    call: Binding, input_tensor: torch.Tensor, dst2src_map: torch.Tensor, rows: int, columns: int
) -> torch.Tensor:
    _, k = checks.tensor("input_tensor", input_tensor, tuple(_DTYPES.values()), ("S", "C"))
    shape = checks.tensor("dst2src_map", dst2src_map, torch.int32)
    entries = math.prod(checks.tensor("dst2src_map", dst2src_map, None, ("T", "topk") if len(shape) == 2 else ("D",)))
    sources = checks.vector("dst2src_map", dst2src_map, None, entries)
    if not isinstance(rows, int | torch.SymInt) or rows < 0 or columns != k:
        raise ValueError(f"output_tensor_shape must be [D, {k}], like input_tensor's rows, got {[rows, columns]}")
    if entries < rows:
        raise ValueError(f"dst2src_map must have at least {rows} entries, one for each output row, got {entries}")
    out = call.empty((rows, k), input_tensor.dtype)
    problem = ShuffleRows(rows, k, NAMES[input_tensor.dtype])
    call.run(SHUFFLE_ROWS, problem, ShuffleArgs(input_tensor, sources[:rows], out))
    return out


_operator = Operator(
    "shuffle_rows", "(Tensor input_tensor, Tensor dst2src_map, SymInt rows, SymInt columns) -> Tensor", _bind
)


def shuffle_rows(
    input_tensor: torch.Tensor, dst2src_map: torch.Tensor, output_tensor_shape: Sequence[int]
) -> torch.Tensor:
    """Gathers rows into a new tensor, bit for bit: `out[i] = input_tensor[dst2src_map[i]]`.

    Args:
        input_tensor: `[S, C]` in fp32, fp16, bf16, fp8, int32, int8 or uint8.
        dst2src_map: int32, flat or `[T, topk]`, with at least `D` entries, each below `S`. A negative one gives a row
            of zeros.
        output_tensor_shape: `(D, C)`.

    Returns:
        `[D, C]` in the input's dtype.
    """
    if not isinstance(output_tensor_shape, (tuple, list)) or len(output_tensor_shape) != 2:
        raise ValueError(f"output_tensor_shape must be [D, C], got {output_tensor_shape!r}")
    return _operator(input_tensor, dst2src_map, *output_tensor_shape)
