"""Each `quant_method`: how its formats are read, and which engines load it."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ..formats import MXFP4, NONE, NVFP4, Format
from ..section import Section
from . import compressed_tensors, modelopt
from .modules import Match, Modules, experts_of
from .rules import EVERY, EXPERTS, Rule, group_size, require_block

_Reader = Callable[[Section, str | None], list[Rule]]


def _fp8(section: Section, engine: str | None) -> list[Rule]:
    section.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    section.choice("store_dtype", ("fp8",), "fp8")
    experts: list[Rule] = []
    if section.choice("expert_dtype", ("fp8", "fp4"), "fp8") == "fp4":
        algorithm = section.choice("moe_quant_algo", ("MXFP4", "NVFP4"), "MXFP4")
        experts.append((EXPERTS, MXFP4 if algorithm == "MXFP4" else NVFP4))
    if section.has("weight_block_size"):
        return [*experts, (EVERY, require_block(section, "weight_block_size"))]
    static = section.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    return [*experts, (EVERY, Format("fp8", static=static, per_tensor=True))]


def _per_channel(weights: Format) -> _Reader:
    return lambda section, engine: [(EVERY, weights)]


def _awq(section: Section, engine: str | None) -> list[Rule]:
    section.choice("version", ("gemm",), "gemm")
    bits = section.choice("w_bit" if section.has("w_bit") else "bits", (4,))
    group = group_size(section, "q_group_size" if section.has("q_group_size") else "group_size")
    return [(EVERY, Format("awq", group, bits, zeros=True))]


def _gptq(section: Section, engine: str | None) -> list[Rule]:
    def read(settings: Section) -> Format:
        group, bits = group_size(settings), settings.choice("bits", (2, 3, 4, 8))
        act_order = settings.flag("desc_act") and group > 0
        symmetric = bool(settings.get("sym", True))
        return Format("gptq", group, bits, act_order, symmetric=symmetric, zeros=not symmetric)

    for key in ("checkpoint_format", "format"):
        section.choice(key, ("gptq", "gptq_v2"), "gptq")  # They differ only in the zeros' values.
    section.choice("is_marlin_format", (False,), False)
    # SGLang applies no exception to routed experts, and does not read the list of quantized modules.
    rules: list[Rule] = [(EXPERTS, read(section))] if engine == "sglang" else []
    key = "modules_in_block_to_quantize"
    groups = (each if isinstance(each, list) else [each] for each in section.items(key, object))
    if listed := [str(name) for names in groups for name in names if engine != "sglang"]:
        # A list that names no routed experts leaves them all quantized.
        experts = {experts_of(name) for name in listed if ".experts" in name} or {".experts"}
        rules.append((Modules([*listed, *experts], Match.SUBSTRING, section.named(key), inverted=True), NONE))
    exceptions = section.section("dynamic") if section.has("dynamic") else Section({})
    for pattern in exceptions.fields:
        excludes = pattern.startswith("-:")
        # Engines match the fused name. Without that list, vLLM sees in the weights' dtypes what else was left out.
        by_stored_name = engine is None or (engine == "vllm" and excludes and not listed)
        match = Match.REGEX if by_stored_name else Match.REGEX | Match.BUILT
        modules = Modules(["re:" + re.sub(r"^[+-]:", "", pattern)], match, section.named("dynamic"))
        if excludes:
            rules.append((modules, NONE))
        else:
            changed = exceptions.section(pattern)
            rules.append((modules, read(Section({**section.fields, **changed.fields}, changed.prefix))))
    return [*rules, (EVERY, read(section))]


class _Method(NamedTuple):
    read: _Reader
    skip_keys: tuple[str, ...]
    """Where the unquantized modules may be listed. The first list counts."""
    matches: dict[str, Match]
    """The engines that load it, and how each reads that list."""


_MODELOPT_LISTS = (
    ("ignore", "exclude_modules"),
    {"vllm": Match.SUBSTRING | Match.WILDCARD | Match.ANY_EXPERT, "sglang": Match.WORDS | Match.WILDCARD},
)
METHODS = {
    "fp8": _Method(
        _fp8,
        ("ignored_layers", "modules_to_not_convert"),
        {"vllm": Match.ANY_EXPERT, "sglang": Match.WORDS | Match.ANY_EXPERT},
    ),
    "fbgemm_fp8": _Method(_per_channel(Format("fp8")), ("modules_to_not_convert",), {"vllm": Match.EXACT}),
    "w8a8_fp8": _Method(_per_channel(Format("fp8")), (), {"sglang": Match.EXACT}),
    "w8a8_int8": _Method(_per_channel(Format("int8")), ("ignore",), {"sglang": Match.SUFFIX | Match.REGEX}),
    "compressed-tensors": _Method(
        compressed_tensors.read, ("ignore",), {"vllm": Match.REGEX, "sglang": Match.SUFFIX | Match.REGEX}
    ),
    "modelopt": _Method(modelopt.read, *_MODELOPT_LISTS),
    "modelopt_mixed": _Method(modelopt.read_mixed, *_MODELOPT_LISTS),
    "mxfp4": _Method(lambda section, engine: [(EXPERTS, MXFP4)], (), {"vllm": Match.EXACT, "sglang": Match.EXACT}),
    "awq": _Method(_awq, ("modules_to_not_convert",), {"vllm": Match.SUBSTRING, "sglang": Match.SUBSTRING}),
    "gptq": _Method(_gptq, (), {"vllm": Match.EXACT, "sglang": Match.EXACT}),
}
ALIASES = {
    "compressed_tensors": "compressed-tensors",
    **dict.fromkeys(("modelopt_fp8", "modelopt_fp4"), "modelopt"),
    **dict.fromkeys(("auto_awq", "awq_marlin"), "awq"),
    **dict.fromkeys(("auto_gptq", "gptq_marlin"), "gptq"),
}
