"""Writing tokens to the paged cache of multi-head latent attention."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, FLOATS, NAMES
from ..core.matrix import Matrix, at, matrix
from ..core.numerics import cast, widen
from ..core.operator import Binding, Operator
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel
from ..core.streaming import Stream, streaming_variant
from ..core.tolerance import bits, exact

_CACHE_FORMATS = {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8", "fp8_e5m2": "e5m2"}
_NARROWEST = 4  # The cast to fp8 converts four values at a time, and does not compile for fewer.


class MlaCache(NamedTuple):
    m: int
    k: int = 576
    """The width of a cache row: the latent part, then `rope` columns."""
    rope: int = 64
    cache: str = "auto"
    dtype: str = "bf16"
    page: int = 64

    @property
    def cache_dtype(self) -> torch.dtype:
        return DTYPES[self.dtype if self.cache == "auto" else self.cache]


class MlaArgs(NamedTuple):
    kv_c: torch.Tensor
    k_pe: torch.Tensor
    cache: torch.Tensor
    slots: torch.Tensor
    scale: torch.Tensor | None
    """None for a bit copy."""


@triton.jit(do_not_specialize=["m"], do_not_specialize_on_alignment=["scale_ptr"])
def _cache_tokens(
    kv_c: Matrix,
    k_pe: Matrix,
    cache: Matrix,
    slot_of: Matrix,
    scale_ptr: tl.tensor,
    m: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PAGE: tl.constexpr,  # Baked in, or each row would take a 64-bit division.
    BLOCK_M: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    STAGES: tl.constexpr,
    EVICT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    offs_l = tl.arange(0, BLOCK_L).to(tl.int64)[None, :]
    offs_r = tl.arange(0, BLOCK_R).to(tl.int64)[None, :]
    if scale_ptr is not None:
        scale = tl.load(scale_ptr)

    for tile in tl.range(tl.program_id(0), tl.cdiv(m, BLOCK_M), tl.num_programs(0), num_stages=STAGES):
        offs_m = tl.cast(tile, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        # No load waits for the slots, so all three share one trip to memory.
        slots = tl.load(at(slot_of, 0, 0, offs_m), offs_m < m, other=-1)
        latent = tl.load(at(kv_c, 0, offs_m, offs_l), (offs_m < m) & (offs_l < LATENT), eviction_policy=EVICT)
        rope = tl.load(at(k_pe, 0, offs_m, offs_r), (offs_m < m) & (offs_r < ROPE), eviction_policy=EVICT)
        if scale_ptr is not None:
            latent = cast(tl.div_rn(widen(latent), scale), cache.ptr.dtype.element_ty)
            rope = cast(tl.div_rn(widen(rope), scale), cache.ptr.dtype.element_ty)
        page, row, kept = slots // PAGE, slots % PAGE, slots >= 0
        tl.store(at(cache, page, row, offs_l), latent, kept & (offs_l < LATENT), eviction_policy=EVICT)
        tl.store(at(cache, page, row, LATENT + offs_r), rope, kept & (offs_r < ROPE), eviction_policy=EVICT)


def _stream(problem: MlaCache) -> Stream:
    wider = triton.next_power_of_2(max(problem.k - problem.rope, problem.rope, 1))
    return Stream(problem.m, wider, DTYPES[problem.dtype].itemsize, wider)


def _plan(plan: Plan, problem: MlaCache, args: MlaArgs, config: Config) -> None:
    if not args.cache.numel():
        return
    stream = _stream(problem)
    rows = stream.tile(config).rows
    latent = problem.k - problem.rope
    stream.launch(
        plan,
        _cache_tokens,
        triton.cdiv(problem.m, rows),
        config,
        *(*map(matrix, args[:3]), matrix(args.slots, varying=True), args.scale, problem.m),
        LATENT=latent,
        ROPE=problem.rope,
        PAGE=problem.page,
        BLOCK_M=rows,
        BLOCK_L=triton.next_power_of_2(max(latent, _NARROWEST)),
        BLOCK_R=triton.next_power_of_2(max(problem.rope, _NARROWEST)),
    )


def _prepare_torch(problem: MlaCache, args: MlaArgs) -> Callable[[], None]:
    """Finds the tokens that have a slot, which waits for the device, and returns the rest of the work."""
    (tokens,) = (args.slots >= 0).nonzero(as_tuple=True)
    slots = args.slots[tokens]
    return partial(_convert_and_place, args, tokens, slots // problem.page, slots % problem.page)


def _convert_and_place(args: MlaArgs, tokens: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor) -> None:
    values = torch.cat([args.kv_c[tokens], args.k_pe[tokens]], dim=1)
    if args.scale is not None:
        limit = torch.finfo(args.cache.dtype).max
        values = (values.float() / args.scale).clamp_(-limit, limit).to(args.cache.dtype)
    bits(args.cache)[pages, rows] = bits(values)


def _make_args(problem: MlaCache, draw: Draw) -> MlaArgs:
    pages = triton.cdiv(problem.m, problem.page) + 1
    kv_c, k_pe = draw.normal((problem.m, problem.k), DTYPES[problem.dtype]).tensor_split([problem.k - problem.rope], 1)
    slots = draw.permutation(pages * problem.page, torch.int64)[: problem.m]
    slots[2:3] = -1
    scale = None if problem.cache == "auto" else draw.uniform((1,), torch.float32, 0.005, 0.02)
    return MlaArgs(kv_c, k_pe, draw.empty((pages, problem.page, problem.k), problem.cache_dtype), slots, scale)


def _check_problem(problem: MlaCache) -> None:
    if not 0 <= problem.rope <= problem.k:
        raise ValueError(f"rope must be from 0 to k={problem.k}, which includes it, got {problem.rope}")


def _cost(problem: MlaCache) -> Cost:
    return Cost(problem.m * (problem.k * (DTYPES[problem.dtype].itemsize + problem.cache_dtype.itemsize) + 8))


MLA_CACHE = declare(
    Kernel(
        name="mla_cache",
        summary="Each token's latent and rotary parts, joined and written to its slot of a paged cache",
        operators={"concat_and_cache_mla": {}},
        problem=MlaCache,
        batch="m",
        sizes=("k", "rope"),
        incidental=("dtype", "page"),
        choices={"cache": ("auto", "fp8", "e5m2"), "dtype": ("bf16", "fp16", "fp32")},
        check_problem=_check_problem,
        min_arch=lambda problem: 80 if problem.cache == "auto" else 89,
        variants=(streaming_variant("tiled", _plan, _stream),),
        make_args=_make_args,
        reference=lambda problem, args: _prepare_torch(problem, args)(),
        outputs=lambda problem: {"cache": exact},
        cost=_cost,
        peers={"torch": _prepare_torch},
        examples=(
            MlaCache(9, page=4),
            MlaCache(7, 50, 11, "fp8", "fp16", 3),
            MlaCache(5, 80, 16, "e5m2", "fp32", 16),
            MlaCache(3, 513, 1, "fp8", page=2),
        ),
        usual=tuple(MlaCache(m, cache=cache) for cache in ("auto", "fp8") for m in (16, 512, 8192)),
    )
)


def _bind(
    call: Binding,
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor | None,
) -> None:
    checks.one_of("kv_cache_dtype", kv_cache_dtype, tuple(_CACHE_FORMATS))
    cache = _CACHE_FORMATS[kv_cache_dtype]
    _, latent = checks.tensor("kv_c", kv_c, FLOATS, ("T", "R"))
    _, rope = checks.tensor("k_pe", k_pe, kv_c.dtype, ("T", "P"))
    (m,) = checks.tensor("slot_mapping", slot_mapping, torch.int64, ("T",))
    for name, part in ("kv_c", kv_c), ("k_pe", k_pe):
        if part.shape[0] < m:
            raise ValueError(f"{name} must have a row for each of slot_mapping's {m} entries, got {part.shape[0]}")
    dtypes = (kv_c.dtype,) if cache == "auto" else (DTYPES[cache], torch.uint8)
    _, page, k = checks.tensor("kv_cache", kv_cache, dtypes, ("blocks", "B", latent + rope))
    scale = None if cache == "auto" else checks.vector("scale", scale, torch.float32, 1)
    problem = MlaCache(m, k, rope, cache, NAMES[kv_c.dtype], page)
    call.run(MLA_CACHE, problem, MlaArgs(kv_c, k_pe, kv_cache.view(dtypes[0]), slot_mapping, scale))


_operator = Operator(
    "concat_and_cache_mla",
    "(Tensor kv_c, Tensor k_pe, Tensor(a!) kv_cache, Tensor slot_mapping, str kv_cache_dtype, Tensor? scale) -> ()",
    _bind,
)


def concat_and_cache_mla(
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor,
) -> None:
    """Writes `kv_c[t]` followed by `k_pe[t]` to `kv_cache[s // B, s % B]`, where `s = slot_mapping[t]`.

    Args:
        kv_c: fp16, bf16 or fp32 `[T, R]`.
        k_pe: `[T, P]` in the same dtype.
        kv_cache: `[blocks, B, R + P]`: in the input's dtype for `"auto"`, else in that fp8 type or uint8.
        slot_mapping: int64, with at most `T` entries. Its length is the token count. Negative slots are skipped.
        kv_cache_dtype: `"auto"` copies bits. `"fp8"`, `"fp8_e4m3"` and `"fp8_e5m2"` store `value / scale`, saturated
            and rounded to nearest even.
        scale: One fp32 element on the device. `"auto"` ignores it.
    """
    _operator(kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, None if kv_cache_dtype == "auto" else scale)
