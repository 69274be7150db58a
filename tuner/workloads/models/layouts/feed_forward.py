"""Dense MLPs and mixtures of experts."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

from ..families import EXPERT_COUNT_KEYS, SHARED_COUNT_KEYS, TOPK_KEYS, Family
from ..parts import Experts, Linear, Part, Router, Split, Ways, unfused
from ..section import Section


def sparse_layers(text: Section, layers: int) -> list[bool]:
    """Whether each layer of a family with experts has them. Its config uses one of these spellings."""
    if listed := text.per_layer("mlp_layer_types", layers, ["dense", "sparse"]):
        return [kind == "sparse" for kind in listed]
    if isinstance(text.get("moe_layer_freq"), list):
        return [bool(flag) for flag in text.per_layer("moe_layer_freq", layers, [0, 1])] or [True] * layers
    if text.has("moe_layers"):
        sparse = set(text.items("moe_layers", int))
        return [layer in sparse for layer in range(layers)]
    first = text.size("first_k_dense_replace", None if text.has("n_routed_experts") else 0, least=0)
    frequency = text.size("moe_layer_freq", 1)
    step = text.size("decoder_sparse_step", 1) * text.size("interleave_moe_layer_step", 1)
    dense = set(text.items("mlp_only_layers", int))
    return [
        layer >= first and layer % frequency == 0 and (layer + 1) % step == 0 and layer not in dense
        for layer in range(layers)
    ]


def dense(text: Section, family: Family, ways: Ways) -> Iterator[Part]:
    return _mlp(text, family, text.size(family.dense_width), text.named(family.dense_width), ways, "down")


def _mlp(
    text: Section, family: Family, whole: int, field: str, ways: Ways, role: Literal["down", "shared_down"]
) -> Iterator[Part]:
    hidden, width = text.size("hidden_size"), ways.share(whole, field)
    module, prefix = (family.mlp, "") if role == "down" else (_within(family, family.shared), "shared_")
    *ups, down = (f"{module}.{name}" for name in family.matrices)
    linear = partial(Linear, bias=family.biases.mlp, in_attention=False)
    outputs = tuple((up, width) for up in ups)
    yield linear(f"{prefix}{'gate_' * family.gated}up_proj", outputs, hidden, after_norm=role == "down")
    yield linear(f"{prefix}down_proj", ((down, hidden),), width, field=field, ranks=ways.ranks, role=role)


def mixture(text: Section, family: Family, split: Split) -> Iterator[Part]:
    assert family.expert_width is not None
    count_key, topk_key = text.spelled(*EXPERT_COUNT_KEYS), text.spelled(*TOPK_KEYS)
    hidden, total, topk = text.size("hidden_size"), text.size(count_key), text.size(topk_key)
    if topk > total:
        raise text.unsupported(topk_key, f"at most {count_key} ({total})")
    yield Router(total, topk, hidden, family.fp32_router, family.expert_bias)
    routed = Experts(
        module=_within(family, f"experts.0.{family.expert_matrix}"),
        local=split.experts.of(text, count_key),
        total=total,
        topk=topk,
        hidden=hidden,
        width=split.each_expert.of(text, family.expert_width),
        field=text.named(family.expert_width),
        ranks=split.each_expert.ranks,
        activation=family.activation,
        gated=family.gated,
        bias=family.expert_bias,
    )

    field, width = _shared_width(text, family.shared_width or family.expert_width, int(bool(family.shared_width)))
    if split.shared is None:
        more = width // text.size(family.expert_width)  # Every rank holds them all.
        yield routed._replace(local=routed.local + more, total=total + more * split.experts.ranks, topk=topk + more)
        return
    if (latent := family.latent) and text.has(latent.width):
        size = text.size(latent.width)
        projection = partial(unfused, bias=family.biases.mlp, in_attention=False)
        yield projection(_within(family, latent.down), size, hidden)
        yield routed._replace(hidden=size)
        yield projection(_within(family, latent.up), hidden, size)
    else:
        yield routed
    if width:
        yield from _mlp(text, family, width, field, split.shared, "shared_down")


def _shared_width(text: Section, key: str, default_count: int) -> tuple[str, int]:
    """The fields behind the shared experts' joint intermediate size, and that size."""
    count_key = next(filter(text.has, SHARED_COUNT_KEYS), None)
    count = text.size(count_key, least=0) if count_key else default_count
    return text.named(key) + (f" × {count_key}" if count_key else ""), count and count * text.size(key, least=0)


def _within(family: Family, module: str) -> str:
    return f"{family.moe}.{module}".removeprefix(".")
