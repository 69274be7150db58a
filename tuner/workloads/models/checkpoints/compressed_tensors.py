"""The formats of a compressed-tensors checkpoint."""

from collections.abc import Iterable

from ..formats import FP8_BLOCK, MXFP4, MXFP8, NONE, NVFP4, STATIC_FP8, Format
from ..section import Section
from .modules import Match, Modules
from .rules import EVERY, EXPERTS, Rule, group_size, require_block

_PRESETS = {
    "FP8": STATIC_FP8,
    "FP8_DYNAMIC": Format("fp8"),
    "FP8_BLOCK": FP8_BLOCK,
    **dict.fromkeys(("W8A8", "INT8"), Format("int8")),
    **{f"W{bits}A16": Format("gptq", 128, bits) for bits in (2, 3, 4, 8)},
    "W4A16_ASYM": Format("gptq", 128, 4, zeros=True),
    **dict.fromkeys(("NVFP4", "NVFP4A16"), NVFP4),
    **dict.fromkeys(("MXFP4", "MXFP4A16"), MXFP4),
    **dict.fromkeys(("MXFP8", "MXFP8A16"), MXFP8),
    "UNQUANTIZED": NONE,
}
_DENSE_STORAGE = (
    *("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_FLOAT_GROUPS = {(each.bits, each.group): each for each in (NVFP4, MXFP4, MXFP8)}


def read(section: Section, engine: str | None) -> list[Rule]:
    """A target that names a module counts before one that names its class."""
    groups = section.section("config_groups")
    section.choice("format", _DENSE_STORAGE, "dense")
    by_name: list[Rule] = []
    by_class: dict[str, Format] = {}
    for name, written in groups.fields.items():
        if isinstance(written, list):
            targets = groups.items(name, str)
            if (weights := _PRESETS.get(name.upper())) is None:
                raise ValueError(f"{groups.named(name)} is not one of the presets {', '.join(_PRESETS)}")
        else:
            targets = groups.section(name).items("targets", str) or ["Linear"]
            if all(target.endswith("Attention") for target in targets):  # It has no weights.
                continue
            weights = _format(groups.section(name))
        by_name.append((Modules(targets, Match.REGEX, groups.named(name)), weights))
        by_class |= dict.fromkeys(targets, weights)
    classes = {"RoutedExperts": EXPERTS, "FusedMoE": EXPERTS, "Linear": EVERY}
    rest = [(modules, by_class[name]) for name, modules in classes.items() if name in by_class]
    if section.get("sparsity_config"):
        _require_dense(section.section("sparsity_config"), by_class.values(), engine)
    return [*by_name, *rest, (EVERY, NONE)]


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


def _format(group: Section) -> Format:
    group.choice("format", _DENSE_STORAGE, "dense")
    weights = group.section("weights")
    bits, size = weights.size("num_bits", 8), group_size(weights, default=0)
    kind = weights.choice("type", ("float", "int"), "int")
    if kind == "float" and (bits, size) in _FLOAT_GROUPS:
        return _FLOAT_GROUPS[bits, size]
    if not group.has("input_activations"):
        weights.choice("type", ("int",), "int")
        act_order = str(weights.get("actorder")).lower() in ("true", "group", "dynamic")
        zeros = not weights.get("symmetric", True)
        return Format("gptq", size, weights.choice("num_bits", (2, 3, 4, 8), 8), act_order, zeros=zeros)

    activations = group.section("input_activations")
    activations.choice("type", (kind,), "int")
    for tensor in (weights, activations):
        tensor.choice("num_bits", (8,), 8)
        tensor.choice("symmetric", (True,), True)
    strategies = ("channel", "tensor", "block") if kind == "float" else ("channel", "tensor")
    implied = {0: "tensor", -1: "channel"}.get(weights.size("group_size", 0, least=-1), "group")
    if (strategy := weights.choice("strategy", strategies, implied)) == "block":
        return require_block(weights, "block_structure")
    activations.choice("strategy", ("token", "tensor"), "tensor")
    static = not activations.flag("dynamic")
    return Format("fp8" if kind == "float" else "int8", static=static, per_tensor=strategy == "tensor")
