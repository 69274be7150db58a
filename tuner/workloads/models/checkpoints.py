"""Which format each module of a model is in, read from its `quantization_config` as vLLM and SGLang read it."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilefit.kernels.formats.fp8 import BLOCK

from ...parsing.values import dtype_name
from .families import model_type_of
from .formats import FP8_BLOCK, NONE, Format, named_format
from .modules import Match, Modules, experts_of, matrices_of, names_of
from .section import Section
from .source import ModelConfig

_Rule = tuple[Modules, Format]
_Reader = Callable[[Section, str | None], list[_Rule]]
_EVERY = Modules([""], Match.SUBSTRING, "")
_EXPERTS = Modules([".experts"], Match.SUBSTRING, "")
_STATIC_FP8 = Format("fp8", static=True, per_tensor=True)
_MODELOPT_FORMATS = {"FP8": _STATIC_FP8, "FP8_PER_CHANNEL_PER_TOKEN": Format("fp8"), "FP8_PB_WO": FP8_BLOCK}
_COMPRESSED_PRESETS = {
    "FP8": _STATIC_FP8,
    "FP8_DYNAMIC": Format("fp8"),
    "FP8_BLOCK": FP8_BLOCK,
    **dict.fromkeys(("W8A8", "INT8"), Format("int8")),
    **{f"W{bits}A16": Format("gptq", 128, bits) for bits in (2, 3, 4, 8)},
    "W4A16_ASYM": Format("gptq", 128, 4),
    "UNQUANTIZED": NONE,
}
_DENSE_STORAGE = "dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"


@dataclass(frozen=True)
class Quantization:
    rules: Sequence[_Rule]
    """The first that names a module gives its format. Without any, the model is not quantized."""
    stated_dtype: str | None
    prefixes: tuple[str, ...]
    """What may stand before `layers` in a module's name."""
    engine: str | None
    fp8_cache: bool = False
    method: str | None = None
    """The checkpoint's `quant_method`, unless `--quant` has replaced it."""
    ue8m0: bool = False
    """Whether the checkpoint asks for activation scales that are powers of two."""

    @property
    def dtype(self) -> str:
        """Of the activations between products."""
        return "fp16" if self.stated_dtype == "fp16" else "bf16"

    def of(self, layer: int, module: str, fused: bool = False) -> Format:
        """An expert's first matrix stands for the layer's routed experts. A `fused` module shares its product."""
        # Only for compressed-tensors do engines look up an expert's own names.
        modules = matrices_of(module, self.engine) if self.method == "compressed-tensors" else [experts_of(module)]
        weights, *others = {self._find(layer, each, fused) for each in modules}
        if others:
            raise ValueError(
                f"layer {layer} has {', '.join(modules)} in different formats, but engines need one for all. "
                "--quant replaces the checkpoint's format"
            )
        return weights

    def _find(self, layer: int, module: str, fused: bool) -> Format:
        names = names_of(layer, module, self.prefixes, fused)
        return next((found for modules, found in self.rules if modules.holds(names)), NONE)


def quantization_of(config: ModelConfig, quant: str | None, engine: str | None = None) -> Quantization:
    """Without an engine, a module stays unquantized if either engine would leave it so."""
    stated = config.holder("dtype", "torch_dtype")
    plain = Quantization([], stated and dtype_name(str(stated[0].get(stated[1]))), _prefixes(config, engine), engine)
    if quant is not None:
        return plain if (named := named_format(quant)) == NONE else replace(plain, rules=[(_EVERY, named)])
    if (section := config.quantization) is None:
        return plain
    try:
        return _read(section, plain)
    except ValueError as error:
        raise ValueError(f"{error}. --quant replaces the checkpoint's format") from None


def _prefixes(config: ModelConfig, engine: str | None) -> tuple[str, ...]:
    """Engines rename by the model's class, so some types have a wrapper's names even in a flat config."""
    model_type = None
    with contextlib.suppress(ValueError):  # Only the experts of an unknown layout are ever looked up.
        model_type = model_type_of(config)
    if config.text is not config.whole or model_type in ("qwen2_vl", "qwen2_5_vl", "glm4v_moe"):
        return "model", "model.language_model", "language_model.model"
    if model_type in ("qwen3_5", "qwen3_5_moe") and engine != "sglang":
        return "model", "model.language_model"
    return ("model",)


def _read(section: Section, plain: Quantization) -> Quantization:
    engine = plain.engine
    if isinstance(section.get("quantization"), dict):  # The layout of ModelOpt's own file.
        section = section.section("quantization")
    fp8_cache = bool(section.get("kv_cache_scheme")) or section.get("kv_cache_quant_algo") == "FP8"
    plain = replace(plain, fp8_cache=fp8_cache)
    implied = "modelopt" if "quant_algo" in section.fields else None
    name = section.choice("quant_method", [*_METHODS, *_ALIASES], implied)
    name = _ALIASES.get(name, name)
    if name == "modelopt" and section.fields.get("quant_algo", "") is None and not section.has("quantized_layers"):
        return plain  # At most the KV cache is quantized.
    read, skip_keys, matches = _METHODS[name]
    if engine is not None and engine not in matches:
        raise ValueError(f"{section.named('quant_method')} is {name}, which {engine} does not load")
    rules = read(section, engine)
    if (engine, name) == ("sglang", "modelopt") and rules[0][1] != _STATIC_FP8:
        raise section.unsupported("quant_algo", "FP8 for SGLang")
    match = matches[engine] if engine else functools.reduce(operator.or_, matches.values())
    key = next(filter(section.get, skip_keys), None)
    skipped = [(Modules(section.items(key, str), match, section.named(key)), NONE)] if key else []
    ue8m0 = name == "fp8" and section.get("scale_fmt") == "ue8m0"
    return replace(plain, rules=[*skipped, *rules], method=name, ue8m0=ue8m0)


def _require_block(section: Section, key: str) -> Format:
    if section.get(key) not in ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"):
        raise section.unsupported(key, f"[{BLOCK}, {BLOCK}]")
    return FP8_BLOCK


def _group_size(section: Section, key: str = "group_size", default: int | None = None) -> int:
    return max(0, section.size(key, default, least=-1))


def _fp8(section: Section, engine: str | None) -> list[_Rule]:
    section.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    for key in ("store_dtype", "expert_dtype"):
        section.choice(key, ("fp8",), "fp8")
    if section.has("weight_block_size"):
        return [(_EVERY, _require_block(section, "weight_block_size"))]
    static = section.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    return [(_EVERY, Format("fp8", static=static, per_tensor=True))]


def _per_channel(weights: Format) -> _Reader:
    return lambda section, engine: [(_EVERY, weights)]


def _modelopt(section: Section, engine: str | None) -> list[_Rule]:
    return [(_EVERY, _MODELOPT_FORMATS[section.choice("quant_algo", _MODELOPT_FORMATS)])]


def _awq(section: Section, engine: str | None) -> list[_Rule]:
    section.choice("version", ("gemm",), "gemm")
    bits = section.choice("w_bit" if section.has("w_bit") else "bits", (4,))
    group = _group_size(section, "q_group_size" if section.has("q_group_size") else "group_size")
    return [(_EVERY, Format("awq", group, bits))]


def _gptq(section: Section, engine: str | None) -> list[_Rule]:
    def read(settings: Section) -> Format:
        group, bits = _group_size(settings), settings.choice("bits", (2, 3, 4, 8))
        act_order = settings.flag("desc_act") and group > 0
        return Format("gptq", group, bits, act_order, symmetric=bool(settings.get("sym", True)))

    for key in ("checkpoint_format", "format"):
        section.choice(key, ("gptq", "gptq_v2"), "gptq")  # They differ only in the zeros' values.
    section.choice("is_marlin_format", (False,), False)
    # SGLang applies no exception to routed experts, and does not read the list of quantized modules.
    rules: list[_Rule] = [(_EXPERTS, read(section))] if engine == "sglang" else []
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
    return [*rules, (_EVERY, read(section))]


def _compressed_tensors(section: Section, engine: str | None) -> list[_Rule]:
    """A target that names a module counts before one that names its class."""
    groups = section.section("config_groups")
    section.choice("format", _DENSE_STORAGE, "dense")
    by_name: list[_Rule] = []
    by_class: dict[str, Format] = {}
    for name, written in groups.fields.items():
        if isinstance(written, list):
            targets = groups.items(name, str)
            if (weights := _COMPRESSED_PRESETS.get(name.upper())) is None:
                raise ValueError(f"{groups.named(name)} is not one of the presets {', '.join(_COMPRESSED_PRESETS)}")
        else:
            targets = groups.section(name).items("targets", str) or ["Linear"]
            if all(target.endswith("Attention") for target in targets):  # It has no weights.
                continue
            weights = _compressed_format(groups.section(name))
        by_name.append((Modules(targets, Match.REGEX, groups.named(name)), weights))
        by_class |= dict.fromkeys(targets, weights)
    classes = {"RoutedExperts": _EXPERTS, "FusedMoE": _EXPERTS, "Linear": _EVERY}
    rest = [(modules, by_class[name]) for name, modules in classes.items() if name in by_class]
    if section.get("sparsity_config"):
        _require_dense(section.section("sparsity_config"), by_class.values(), engine)
    return [*by_name, *rest, (_EVERY, NONE)]


def _require_dense(sparsity: Section, formats: Iterable[Format], engine: str | None) -> None:
    """Many dense checkpoints have this section, which then only reports how many weights are zero."""
    sparsity.choice("format", ("dense",), "dense")
    if not sparsity.get("targets"):
        return
    # SGLang runs the rest as dense weights.
    if sparsity.get("sparsity_structure") == "2:4" and any(each.kind in ("fp8", "int8") for each in formats):
        raise ValueError(f"{sparsity.named('sparsity_structure')} is 2:4, which neither engine loads in 8 bits")
    if engine == "vllm":
        raise sparsity.unsupported("targets", "empty for vLLM")


def _compressed_format(group: Section) -> Format:
    group.choice("format", _DENSE_STORAGE, "dense")
    weights = group.section("weights")
    if not group.has("input_activations"):
        weights.choice("type", ("int",), "int")
        act_order = str(weights.get("actorder")).lower() in ("true", "group", "dynamic")
        return Format("gptq", _group_size(weights, default=0), weights.choice("num_bits", (2, 3, 4, 8), 8), act_order)

    activations = group.section("input_activations")
    kind = weights.choice("type", ("float", "int"), "int")
    activations.choice("type", (kind,), "int")
    for tensor in (weights, activations):
        tensor.choice("num_bits", (8,), 8)
        tensor.choice("symmetric", (True,), True)
    strategies = ("channel", "tensor", "block") if kind == "float" else ("channel", "tensor")
    implied = {0: "tensor", -1: "channel"}.get(weights.size("group_size", 0, least=-1), "group")
    if (strategy := weights.choice("strategy", strategies, implied)) == "block":
        return _require_block(weights, "block_structure")
    activations.choice("strategy", ("token", "tensor"), "tensor")
    static = not activations.flag("dynamic")
    return Format("fp8" if kind == "float" else "int8", static=static, per_tensor=strategy == "tensor")


class _Method(NamedTuple):
    read: _Reader
    skip_keys: tuple[str, ...]
    """Where the unquantized modules may be listed. The first list counts."""
    matches: dict[str, Match]
    """The engines that load it, and how each reads that list."""


_METHODS = {
    "fp8": _Method(
        _fp8,
        ("ignored_layers", "modules_to_not_convert"),
        {"vllm": Match.ANY_EXPERT, "sglang": Match.WORDS | Match.ANY_EXPERT},
    ),
    "fbgemm_fp8": _Method(_per_channel(Format("fp8")), ("modules_to_not_convert",), {"vllm": Match.EXACT}),
    "w8a8_fp8": _Method(_per_channel(Format("fp8")), (), {"sglang": Match.EXACT}),
    "w8a8_int8": _Method(_per_channel(Format("int8")), ("ignore",), {"sglang": Match.SUFFIX | Match.REGEX}),
    "compressed-tensors": _Method(
        _compressed_tensors, ("ignore",), {"vllm": Match.REGEX, "sglang": Match.SUFFIX | Match.REGEX}
    ),
    "modelopt": _Method(
        _modelopt,
        ("ignore", "exclude_modules"),
        {"vllm": Match.SUBSTRING | Match.WILDCARD | Match.ANY_EXPERT, "sglang": Match.WORDS | Match.WILDCARD},
    ),
    "awq": _Method(_awq, ("modules_to_not_convert",), {"vllm": Match.SUBSTRING, "sglang": Match.SUBSTRING}),
    "gptq": _Method(_gptq, (), {"vllm": Match.EXACT, "sglang": Match.EXACT}),
}
_ALIASES = {
    "compressed_tensors": "compressed-tensors",
    "modelopt_fp8": "modelopt",
    **dict.fromkeys(("auto_awq", "awq_marlin"), "awq"),
    **dict.fromkeys(("auto_gptq", "gptq_marlin"), "gptq"),
}
