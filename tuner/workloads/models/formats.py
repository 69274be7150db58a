"""Which number format each module of a model is in, from its `quantization_config` or from `--quant`."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...parsing.values import dtype_name, shown
from .section import Section
from .source import ModelConfig

BLOCK = 128


class Format(NamedTuple):
    kind: Literal["none", "fp8", "fp8-block", "int8", "awq", "gptq", "qserve"]
    group: int = 0
    """How many inputs share a weight scale; 0 for all of them."""
    bits: int = 8
    act_order: bool = False
    static: bool = False
    """Whether activations have a stored scale, which needs none of our quantization operators."""
    per_tensor: bool = False
    """Whether an 8-bit weight has one scale, rather than one for each output."""
    symmetric: bool = True
    """Whether a GPTQ checkpoint says `sym`."""


NONE = Format("none")
_FP8_BLOCK = Format("fp8-block", BLOCK)
_NAMED = {
    "fp8": Format("fp8"),
    "fp8-block": _FP8_BLOCK,
    "int8": Format("int8"),
    "awq": Format("awq", 128, 4),
    "gptq": Format("gptq", 128, 4),
    "qserve": Format("qserve", 128, 4),
    "qserve-channel": Format("qserve", 0, 4),
    "none": NONE,
}
_OTHER_SPELLINGS = {
    **dict.fromkeys(("fp8-blockwise", "blockwise-fp8", "block-fp8", "blockwise"), "fp8-block"),
    **dict.fromkeys(("fp8-dynamic", "fp8-channel", "w8a8-fp8"), "fp8"),
    **dict.fromkeys(("w8a8", "w8a8-int8"), "int8"),
    **dict.fromkeys(("int4", "4bit", "4-bit", "w4a16"), "gptq"),
    **dict.fromkeys(("qoq", "w4a8"), "qserve"),
    "bf16": "none",
}
_SKIP_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_LAYER_PREFIXES = ("model", "language_model.model", "model.language_model")


class _Modules:
    """A set of modules, given as dotted runs of their names, wildcards, `re:` patterns or the class `Linear`."""

    def __init__(self, patterns: Iterable[str], field: str) -> None:
        self._runs: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for pattern in patterns:
            if not pattern.startswith("re:") and "*" not in pattern:
                self._runs.add(pattern.strip("."))
                continue
            try:
                regex = pattern.removeprefix("re:") if pattern.startswith("re:") else fnmatch.translate(pattern)
                self._patterns.append(re.compile(regex))
            except re.error as error:
                raise ValueError(f"{field} has the bad pattern {shown(pattern)}: {error}") from None

    def __contains__(self, name: str) -> bool:
        words = name.split(".")
        runs = (".".join(words[start:end]) for end in range(len(words) + 1) for start in range(end))
        return "Linear" in self._runs or not self._runs.isdisjoint(runs) or any(p.match(name) for p in self._patterns)


_Rule = tuple[_Modules, Format]
_EVERY = _Modules(["Linear"], "")


@dataclass(frozen=True)
class Quantization:
    rules: Sequence[_Rule]
    """The first that names a module gives its format. Without any, the model is not quantized."""
    dtype: str
    """Of the activations between products."""
    fp8_cache: bool
    wrapped: bool
    method: str | None = None
    """The checkpoint's `quant_method`, unless `--quant` has replaced it."""
    ue8m0: bool = False
    """Whether the checkpoint asks for activation scales that are powers of two."""

    def of(self, layer: int, module: str) -> Format:
        names = [f"{prefix}.layers.{layer}.{module}" for prefix in _LAYER_PREFIXES[: None if self.wrapped else 1]]
        return next((found for modules, found in self.rules if any(name in modules for name in names)), NONE)


def quantization_of(config: ModelConfig, quant: str | None) -> Quantization:
    rules: list[_Rule] = []
    fp8_cache, method, ue8m0 = False, None, False
    if quant is not None:
        named = named_format(quant)
        rules = [] if named == NONE else [(_EVERY, named)]
    elif holder := config.holder("quantization_config", "compression_config"):
        section = holder[0].section(holder[1])
        skipped = [(_Modules(section.items(key, str), section.named(key)), NONE) for key in _SKIP_KEYS]
        method, own = _rules(section)
        rules = skipped + own
        ue8m0 = method == "fp8" and section.get("scale_fmt") == "ue8m0"
        fp8_cache = bool(section.get("kv_cache_scheme"))
    stated = config.holder("dtype", "torch_dtype")
    dtype = "fp16" if stated and dtype_name(str(stated[0].get(stated[1]))) == "fp16" else "bf16"
    return Quantization(rules, dtype, fp8_cache, wrapped=config.text is not config.whole, method=method, ue8m0=ue8m0)


def named_format(quant: str) -> Format:
    name = str(quant).strip().lower().replace("_", "-")
    if (name := _OTHER_SPELLINGS.get(name, name)) not in _NAMED:
        raise ValueError(f"--quant must be one of {', '.join(_NAMED)}; got {shown(quant)}")
    return _NAMED[name]


def _rules(section: Section) -> tuple[str, list[_Rule]]:
    """The checkpoint's method, and the rules that it states."""
    try:
        method = section.choice("quant_method", _READERS, "modelopt" if section.has("quant_algo") else None)
        return method, _READERS[method](section)
    except ValueError as error:
        raise ValueError(f"{error}. --quant replaces the checkpoint's format") from None


def _require_block(section: Section, key: str) -> Format:
    if section.get(key) not in ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"):
        raise section.unsupported(key, f"[{BLOCK}, {BLOCK}]")
    return _FP8_BLOCK


def _group_size(section: Section, default: int | None = None) -> int:
    return max(0, section.size("group_size", default, least=-1))


def _fp8(section: Section) -> list[_Rule]:
    section.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    if section.has("weight_block_size"):
        return [(_EVERY, _require_block(section, "weight_block_size"))]
    static = section.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    return [(_EVERY, Format("fp8", static=static, per_tensor=section.get("quant_method") != "fbgemm_fp8"))]


def _modelopt(section: Section) -> list[_Rule]:
    section.choice("quant_algo", ("fp8",))
    return [(_EVERY, Format("fp8", static=True, per_tensor=True))]


def _awq(section: Section) -> list[_Rule]:
    section.choice("version", ("gemm",), "gemm")
    return [(_EVERY, Format("awq", _group_size(section), section.choice("bits", (4,))))]


def _gptq(section: Section) -> list[_Rule]:
    def read(settings: Section) -> Format:
        group, bits = _group_size(settings), settings.choice("bits", (2, 3, 4, 8))
        act_order = settings.flag("desc_act") and group > 0
        return Format("gptq", group, bits, act_order, symmetric=bool(settings.get("sym", True)))

    section.choice("checkpoint_format", ("gptq",), "gptq")
    rules = []
    exceptions = section.section("dynamic") if section.has("dynamic") else Section({})
    for pattern in exceptions.fields:
        modules = _Modules(["re:" + re.sub(r"^[+-]:", "", pattern)], section.named("dynamic"))
        if pattern.startswith("-:"):
            rules.append((modules, NONE))
        else:
            changed = exceptions.section(pattern)
            rules.append((modules, read(Section({**section.fields, **changed.fields}, changed.prefix))))
    key = "modules_in_block_to_quantize"
    listed = [str(name) for names in section.items(key, list) for name in names]
    return [*rules, (_Modules(listed, section.named(key)) if listed else _EVERY, read(section))]


def _compressed_tensors(section: Section) -> list[_Rule]:
    groups = section.section("config_groups")
    by_class: list[_Rule] = []
    by_name: list[_Rule] = []
    for group in map(groups.section, groups.fields):
        targets = group.items("targets", str) or ["Linear"]
        rule = _Modules(targets, group.named("targets")), _compressed_format(group)
        (by_class if "Linear" in targets else by_name).append(rule)
    return by_name + by_class


def _compressed_format(group: Section) -> Format:
    weights = group.section("weights")
    if not group.has("input_activations"):
        weights.choice("type", ("int",))
        act_order = weights.get("actorder") in (True, "group", "dynamic")
        return Format("gptq", _group_size(weights, 0), weights.choice("num_bits", (2, 3, 4, 8)), act_order)

    activations = group.section("input_activations")
    kind = weights.choice("type", ("float", "int"))
    activations.choice("type", (kind,))
    for tensor in (weights, activations):
        tensor.choice("num_bits", (8,))
        tensor.choice("symmetric", (True,), True)
    strategies = ("channel", "tensor", "block") if kind == "float" else ("channel", "tensor")
    if (strategy := weights.choice("strategy", strategies, "tensor")) == "block":
        return _require_block(weights, "block_structure")
    activations.choice("strategy", ("token", "tensor"), "tensor")
    static = not activations.flag("dynamic")
    return Format("fp8" if kind == "float" else "int8", static=static, per_tensor=strategy == "tensor")


_READERS = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "awq": _awq,
    "gptq": _gptq,
}
