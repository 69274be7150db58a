"""Which format each module of a model is in, read from its `quantization_config` as vLLM and SGLang read it."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....parsing.values import dtype_name
from ..families import known_type_of
from ..formats import NONE, Format, named_format
from ..section import Section
from ..source import ModelConfig
from .methods import ALIASES, METHODS
from .modelopt import MIXED
from .modules import Modules, experts_of, matrices_of, names_of
from .rules import EVERY, Rule


@dataclass(frozen=True)
class Quantization:
    rules: Sequence[Rule]
    """The first that names a module gives its format. Without any, the model is not quantized."""
    stated_dtype: str | None
    prefixes: tuple[str, ...]
    """What may stand before `layers` in a module's name, with its dot."""
    engine: str | None
    fp8_cache: bool = False
    method: str | None = None
    """The checkpoint's `quant_method`, unless `--quant` has replaced it."""
    origin: str = "--quant"
    """The field or file that gives the formats."""
    ue8m0: bool = False
    """Whether the checkpoint asks for activation scales that are powers of two."""

    @property
    def dtype(self) -> str:
        """Of the activations between products."""
        return "fp16" if self.stated_dtype == "fp16" else "bf16"

    def of(self, layer: int | None, module: str, fused: bool = False) -> Format:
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

    def _find(self, layer: int | None, module: str, fused: bool) -> Format:
        names = names_of(layer, module, self.prefixes, fused)
        return next((found for modules, found in self.rules if modules.holds(names)), NONE)


def quantization_of(config: ModelConfig, quant: str | None, engine: str | None = None) -> Quantization:
    """Without an engine, a module stays unquantized if either engine would leave it so."""
    model_type = known_type_of(config)  # Only the experts of an unknown layout are ever looked up.
    stated = config.holder("dtype", "torch_dtype")
    dtype = stated and dtype_name(str(stated[0].get(stated[1])))
    plain = Quantization([], dtype, _prefixes(config, model_type, engine), engine)
    if quant is not None:
        return plain if (named := named_format(quant)) == NONE else replace(plain, rules=[(EVERY, named)])
    if (section := config.quantization) is None:
        return plain
    try:
        return _read(_as_engines_take(section, config, model_type), replace(plain, origin=section.prefix.rstrip(".: ")))
    except ValueError as error:
        raise ValueError(f"{error}. --quant replaces the checkpoint's format") from None


def _prefixes(config: ModelConfig, model_type: str | None, engine: str | None) -> tuple[str, ...]:
    """Engines rename by the model's class, so some types have a wrapper's names even in a flat config."""
    own = {"deepseek_v4": ("model.", ""), "nemotron_h": ("model.", "backbone.")}.get(model_type or "", ("model.",))
    if config.text is not config.whole or model_type in ("qwen2_vl", "qwen2_5_vl", "glm4v_moe"):
        return *own, "model.language_model.", *(f"language_model.{prefix}" for prefix in own)
    if model_type in ("qwen3_5", "qwen3_5_moe", "gemma4") and engine != "sglang":
        return *own, "model.language_model."
    return own


def _as_engines_take(section: Section, config: ModelConfig, model_type: str | None) -> Section:
    """For two families, the section alone would give the wrong formats."""
    if model_type == "kimi_linear" and section.get("format") == "mxfp4-pack-quantized":
        return section.changed({"quant_method": "mxfp4"})  # It targets linear layers that are stored unquantized.
    if model_type == "deepseek_v4" and section.get("quant_method") == "fp8" and not section.has("expert_dtype"):
        if not config.text.has("expert_dtype"):  # vLLM then assumes fp4, and SGLang looks at the weights.
            raise ValueError(f"{config.text.named('expert_dtype')} is missing, and may be fp4 or fp8")
        return section.changed({"expert_dtype": config.text.choice("expert_dtype", ("fp4", "fp8"))})
    return section


def _read(section: Section, plain: Quantization) -> Quantization:
    engine = plain.engine
    if isinstance(section.get("quantization"), dict):  # The layout of ModelOpt's own file.
        section = section.section("quantization")
    fp8_cache = bool(section.get("kv_cache_scheme")) or section.get("kv_cache_quant_algo") == "FP8"
    plain = replace(plain, fp8_cache=fp8_cache)
    implied = "modelopt" if "quant_algo" in section.fields else None
    name = section.choice("quant_method", [*METHODS, *ALIASES], implied)
    name = ALIASES.get(name, name)
    if name == "modelopt" and section.fields.get("quant_algo", "") is None and not section.has("quantized_layers"):
        return plain  # At most the KV cache is quantized.
    if name == "modelopt" and str(section.get("quant_algo")).upper() == MIXED:
        name = "modelopt_mixed"
    read, skip_keys, matches = METHODS[name]
    if engine is not None and engine not in matches:
        raise ValueError(f"{section.named('quant_method')} is {name}, which {engine} does not load")
    rules = read(section, engine)
    match = matches[engine] if engine else functools.reduce(operator.or_, matches.values())
    key = next(filter(section.get, skip_keys), None)
    skipped = [(Modules(section.items(key, str), match, section.named(key)), NONE)] if key else []
    ue8m0 = name == "fp8" and section.get("scale_fmt") == "ue8m0"
    return replace(plain, rules=[*skipped, *rules], method=name, ue8m0=ue8m0)
