"""Writing keys and values to a paged cache."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilefit.db.records import Cost

from ..core import checks
from ..core.draw import Draw
from ..core.dtypes import DTYPES, HALF, NAMES
from ..core.matrix import Matrix, at, matrix
from ..core.operator import Binding, Operator
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..core.registry import declare
from ..core.spec import Config, Kernel
from ..core.streaming import Stream, streaming_variant
from ..core.tolerance import exact

_PAGE = 16


class KvCache(NamedTuple):
    m: int
    heads: int = 8
    k: int = 128
    """The width of a head."""
    dtype: str = "bf16"


class KvArgs(NamedTuple):
    key: torch.Tensor
    value: torch.Tensor
    cache: torch.Tensor
    """`[pages, heads, rows, 2k]`"""
    slots: torch.Tensor


@triton.jit(do_not_specialize=["m", "page"])
def _cache_heads(
    keys: Matrix,
    values: Matrix,
    cache: Matrix,  # Of one head, by page and row.
    stride_head: tl.tensor,
    slot_of: Matrix,
    m: tl.tensor,
    page: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EVICT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    columns = tl.arange(0, BLOCK_K)[None, :]
    for tile in tl.range(tl.program_id(0), tl.cdiv(m * HEADS, BLOCK_M), tl.num_programs(0), num_stages=STAGES):
        rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        token, head = rows // HEADS, rows % HEADS
        live = (token < m) & (columns < WIDTH)
        # No load waits for the slots, so all three share one trip to memory.
        slots = tl.load(at(slot_of, 0, 0, token), token < m, other=-1)
        key = tl.load(at(keys, token, head, columns), live, eviction_policy=EVICT)
        value = tl.load(at(values, token, head, columns), live, eviction_policy=EVICT)
        to_head = head.to(tl.int64) * stride_head
        tl.store(at(cache, slots // page, slots % page, columns) + to_head, key, live & (slots >= 0))
        tl.store(at(cache, slots // page, slots % page, WIDTH + columns) + to_head, value, live & (slots >= 0))


def _stream(problem: KvCache) -> Stream:
    width = triton.next_power_of_2(problem.k)
    return Stream(problem.m * problem.heads, width, element_bytes=4, unit=width)


def _plan(plan: Plan, problem: KvCache, args: KvArgs, config: Config) -> None:
    if not args.cache.numel():
        return
    stream = _stream(problem)
    tile = stream.tile(config)
    stream.launch(
        plan,
        _cache_heads,
        triton.cdiv(stream.rows, tile.rows),
        config,
        *(matrix(args.key), matrix(args.value), matrix(args.cache[:, 0]), args.cache.stride(1)),
        *(matrix(args.slots, varying=True), problem.m, args.cache.shape[2]),
        HEADS=problem.heads,
        WIDTH=problem.k,
        BLOCK_M=tile.rows,
        BLOCK_K=tile.columns,
    )


def prepare_torch(args: KvArgs) -> Callable[[], None]:
    """Finds the tokens that have a slot, which waits for the device, and returns the rest of the work."""
    (tokens,) = (args.slots >= 0).nonzero(as_tuple=True)
    slots, page = args.slots[tokens], args.cache.shape[2]
    return partial(_place, args, tokens, slots // page, slots % page)


def _place(args: KvArgs, tokens: torch.Tensor, pages: torch.Tensor, rows: torch.Tensor) -> None:
    args.cache[pages, :, rows] = torch.cat([args.key[tokens], args.value[tokens]], dim=2)


def draw_cache(problem: KvCache, draw: Draw) -> tuple[torch.Tensor, torch.Tensor]:
    """An empty cache, and the tokens' slots."""
    pages = triton.cdiv(problem.m, _PAGE) + 1
    slots = draw.permutation(pages * _PAGE, torch.int64)[: problem.m]
    slots[2:3] = -1
    return draw.empty((pages, _PAGE, problem.heads, 2 * problem.k), DTYPES[problem.dtype]).transpose(1, 2), slots


def _make_args(problem: KvCache, draw: Draw) -> KvArgs:
    shape, dtype = problem[:3], DTYPES[problem.dtype]
    return KvArgs(draw.normal(shape, dtype), draw.normal(shape, dtype), *draw_cache(problem, draw))


KV_CACHE = declare(
    Kernel(
        name="kv_cache",
        summary="Each head's key and value, joined and written to their token's slot of a paged cache",
        operators={"concat_and_cache_kv": {}},
        problem=KvCache,
        batch="m",
        sizes=("heads", "k"),
        incidental=("dtype",),
        choices={"dtype": ("bf16", "fp16")},
        variants=(streaming_variant("tiled", _plan, _stream),),
        make_args=_make_args,
        reference=lambda problem, args: prepare_torch(args)(),
        outputs=lambda problem: {"cache": exact},
        cost=lambda problem: Cost(problem.m * (8 * problem.heads * problem.k + 8)),
        peers={"torch": lambda problem, args: prepare_torch(args)},
        examples=(KvCache(9, 2, 64), KvCache(5, 3, 20, "fp16")),
        usual=tuple(map(KvCache, (16, 512, 8192))),
    )
)


def check_write(key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor) -> KvCache:
    rows, heads, k = checks.tensor("key", key, HALF, ("T", "H", "D"))
    checks.tensor("value", value, key.dtype, (rows, heads, k))
    checks.tensor("kv_cache", kv_cache, key.dtype, ("blocks", heads, "B", 2 * k))
    (m,) = checks.tensor("slot_mapping", slot_mapping, torch.int64, ("T",))
    if rows < m:
        raise ValueError(f"key must have a row for each of slot_mapping's {m} entries, got {rows}")
    if m * heads >= 2**31:
        raise ValueError(f"key must have under 2³¹ heads in all, got shape {list(key.shape)}")
    return KvCache(m, heads, k, NAMES[key.dtype])


def _bind(
    call: Binding, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
) -> None:
    args = KvArgs(key, value, kv_cache, slot_mapping)
    call.run(KV_CACHE, check_write(*args), args)


_operator = Operator(
    "concat_and_cache_kv", "(Tensor key, Tensor value, Tensor(a!) kv_cache, Tensor slot_mapping) -> ()", _bind
)


def concat_and_cache_kv(
    key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
) -> None:
    """Writes `key[t, h]` followed by `value[t, h]` to `kv_cache[s // B, h, s % B]`, where `s = slot_mapping[t]`.

    Args:
        key: fp16 or bf16 `[T, H, D]`.
        value: The same dtype and shape.
        kv_cache: `[blocks, H, B, 2D]` of that dtype, with its axes in any order in memory.
        slot_mapping: int64, with at most `T` entries. Its length is the token count. Negative slots are skipped.
    """
    _operator(key, value, kv_cache, slot_mapping)
