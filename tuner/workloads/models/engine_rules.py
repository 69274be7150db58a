"""Where the engines differ in what they offer our plugins: on Hopper, with their default options.

These are facts about the releases that `kernels/engines/` is tested with, and `tests/engines/` holds them to those.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import Any, ClassVar

from tilefit.engines.layers import FP4_STEP
from tilefit.kernels.formats.fp8 import BLOCK
from tilefit.kernels.grouped import topk
from tilefit.kernels.products.unscaled import FUSED_A_SHAPE

from ...parsing.values import shown
from .checkpoints import Quantization
from .families import family_of, model_type_of
from .formats import MXFP4, NVFP4, STATIC_FP8, Format
from .parts import SILU, Experts, Heads, Linear, Router, Split, Ways
from .rotary import rotation_fields
from .source import ModelConfig
from .steps import Step, step

_MARLIN_GROUPS = (0, 32, 64, 128)


class Rules(ABC):
    """One engine's rules for one model."""

    name: ClassVar[str]
    maps_experts: ClassVar[bool]
    """Whether expert parallelism gives us every rank's ids with an `expert_map`, rather than local ids."""
    shuffled_kinds: ClassVar[tuple[str, ...]]
    """The 4-bit formats whose weights go through `gptq_shuffle` at load time."""
    unchecked_types: ClassVar[tuple[str, ...]] = "deepseek_v4", "kimi_linear", "minimax_m3"
    """How the model types begin whose launches have not been compared with the engine's own model."""

    def __init__(self, config: ModelConfig, quantization: Quantization, split: Split, families: Collection[str]):
        self.model_type = model_type_of(config)
        self.family, self.text = family_of(config)
        self.quantization = quantization
        self.asked = split
        self.families = families

    @abstractmethod
    def split(self) -> Split:
        """How the engine shares the model out, given the split that was asked for."""

    @abstractmethod
    def offers_linear(self, part: Linear, weights: Format) -> bool:
        """Whether a quantized linear layer reaches the plugin."""

    @abstractmethod
    def quantizer(self, part: Linear, n: int, weights: Format) -> Step | None:
        """Our launch that quantizes an 8-bit layer's input, or None if the engine does that itself."""

    @abstractmethod
    def offers_experts(self, part: Experts, weights: Format) -> bool:
        """Whether a MoE layer that `fused_experts` could run is taken by the plugin."""

    def experts_format(self, weights: Format) -> Format:
        """The format in which the engine builds experts that the checkpoint has in this one."""
        return weights

    @property
    def quantizes_routers(self) -> bool:
        """Whether a router is a quantized linear layer unless the checkpoint leaves it out."""
        return False

    def offers_router(self, part: Router) -> bool:
        """Whether an unquantized router is a plain linear layer. One with fp32 logits has kernels of its own."""
        return not part.fp32

    def offers_unquantized(self, part: Linear, n: int) -> bool:
        return part.role != "indexer_key" and not (part.always_ours and (n, part.k) == FUSED_A_SHAPE)

    def width(self, n: int, weights: Format) -> int:
        """The columns of the product that the engine runs for a layer of `n` outputs."""
        return n

    def before_attention(self, heads: Heads, layer: int) -> Iterator[Step]:
        """Our launches between the QKV product and attention."""
        return iter(())

    def before_unquantized(self, part: Linear | Router) -> Iterator[Step]:
        """Our launch, if any, that gives the input of a layer which takes it unquantized."""
        return iter(())

    def chooses_experts(self, part: Router) -> bool:
        """Whether the choice by its logits is ours."""
        return False

    def inside_own_experts(self, part: Experts, weights: Format) -> Iterator[Step]:
        """Our launches within a MoE layer that stays with the engine."""
        return iter(())

    def _groups(self, k: int, **options: Any) -> Step:
        return step("sgl_per_token_group_quant_8bit", k=k, group=BLOCK, dtype=self.quantization.dtype, **options)

    def _rows(self, k: int, weights: Format, fused: bool = False) -> Step:
        op = "sgl_per_token_quant_fp8" if weights.kind == "fp8" and not fused else "token_quant"
        return step(op, k=k, dtype=self.quantization.dtype, quant=weights.kind, fused=fused)


class Vllm(Rules):
    name = "vLLM"
    maps_experts = True
    shuffled_kinds = ("awq", "gptq")

    # In these, vLLM's own kernel does the SiLU and the down projection's group quantization. Our plugin turns it down
    # only in compiled models without experts.
    _FUSE_ACTIVATION = "llama4", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"
    # Models whose norms our compiler pass leaves: they follow each block, are of another kind, or have fp32 weights.
    _KEEP_NORM = (
        *("olmo", "olmo2", "olmo3", "exaone4", "cohere", "cohere2", "phimoe"),
        *("gemma", "gemma2", "gemma3", "qwen3_next"),
    )
    _CHUNK_GATE = "glm", "phi3"  # Our pass knows only a gate that is sliced off.
    _ROUTE_IN_HALF = "deepseek_v2", "deepseek_v3", "kimi_k2"  # Though their reference code does so in fp32.
    _ROUTE_BY_SOFTMAX = (
        *("mixtral", "olmoe", "gpt_oss"),
        *("qwen2_moe", "qwen3_moe", "qwen3_vl_moe", "qwen3_next", "qwen3_5_moe"),
    )
    _NOT_COMPILED = "deepseek_v32", "glm_moe_dsa", "qwen3_5", "qwen3_5_moe"

    def split(self) -> Split:
        """Each data-parallel rank has a copy of all but the routed experts."""
        split = self.asked
        if split.experts.ranks not in (1, split.dense.ranks):
            raise ValueError(f"vLLM deals experts out to all GPUs or to none, so --ep must be 1 or {split.dense.ranks}")
        shares_tokens = split.experts.ranks > 1 and self._is_data_parallel
        return split._replace(dense=split.attention, shared=Ways(1, "") if shares_tokens else split.attention)

    def offers_linear(self, part: Linear, weights: Format) -> bool:
        return part.role != "indexer_key" and (weights.kind != "awq" or weights.group in _MARLIN_GROUPS)

    def quantizer(self, part: Linear, n: int, weights: Format) -> Step | None:
        # FBGEMM's checkpoints cap their scales, which our quantizer cannot.
        if "products" not in self.families or weights.static or self.quantization.method == "fbgemm_fp8":
            return None
        if part.after_norm and self._compiles_norm:
            group, quant = (BLOCK, "fp8") if weights.kind == "fp8-block" else (0, weights.kind)
            return step("add_rms_norm_quant", k=part.k, group=group, dtype=self.quantization.dtype, quant=quant)
        fused = part.role == "down" and self._compiles_silu
        if weights.kind != "fp8-block":
            return self._rows(part.k, weights, fused)
        if part.role in ("down", "shared_down") and self.model_type in self._FUSE_ACTIVATION:
            return None
        return self._groups(part.k, scales="column", fused=fused)  # Whatever the checkpoint's `scale_fmt`.

    def before_unquantized(self, part: Linear | Router) -> Iterator[Step]:
        dtype = self.quantization.dtype
        if isinstance(part, Router):
            if self._compiles_norm and self.model_type != "gemma4":
                yield step("add_rms_norm", k=part.hidden, dtype=dtype)
        elif part.after_norm and self._compiles_norm:
            yield step("add_rms_norm", k=part.k, dtype=dtype)
        elif part.role == "down" and self._compiles_silu:
            yield step("silu_and_mul", k=part.k, dtype=dtype)

    def chooses_experts(self, part: Router) -> bool:
        return self.model_type in self._ROUTE_BY_SOFTMAX and topk.takes(part.experts, part.topk)

    def before_attention(self, heads: Heads, layer: int) -> Iterator[Step]:
        if self.model_type == "gemma4" or self.quantization.fp8_cache:
            return
        shape = {"k": heads.width, "dtype": self.quantization.dtype}
        if rotation := rotation_fields(self.model_type, self.text, heads.width, layer):
            yield step("rope_and_cache_kv", heads=heads.query, kv_heads=heads.key, **shape, **rotation)
        else:
            yield step("concat_and_cache_kv", heads=heads.key, **shape)

    @property
    def _compiles_silu(self) -> bool:
        """Whether our compiler pass finds a dense MLP's SiLU. A shared expert's is hidden inside the MoE operator."""
        is_silu = self.text.get("hidden_act", "silu") == "silu" and self.family.activation == SILU
        return is_silu and self.model_type not in self._NOT_COMPILED + self._CHUNK_GATE

    @property
    def _compiles_norm(self) -> bool:
        return self.asked.attention.ranks == 1 and self.model_type not in self._NOT_COMPILED + self._KEEP_NORM

    def offers_experts(self, part: Experts, weights: Format) -> bool:
        if self._is_data_parallel:
            return False
        if weights.is_fp4:
            is_padded = self.model_type == "gpt_oss" and self.quantization.method == "mxfp4"
            return part.hidden % FP4_STEP == 0 and (is_padded or part.width % FP4_STEP == 0)
        if self.quantization.method in ("awq", "gptq"):  # What Marlin cannot run goes to a method that we leave.
            return weights.symmetric and part.hidden % 128 == 0
        return True

    def offers_router(self, part: Router) -> bool:
        if self.model_type in self._ROUTE_IN_HALF:
            return self.text.get("moe_router_dtype") != "float32"
        return super().offers_router(part)

    def experts_format(self, weights: Format) -> Format:
        is_fp8 = weights.kind in ("fp8", "fp8-block")
        return STATIC_FP8 if is_fp8 and self.quantization.method == "modelopt" else weights

    def width(self, n: int, weights: Format) -> int:
        pads = self.quantization.method in ("modelopt", "modelopt_mixed") and weights.kind == "fp8-block"
        return -(-n // BLOCK) * BLOCK if pads else n

    @property
    def quantizes_routers(self) -> bool:
        return self.model_type in ("qwen3_moe", "qwen3_vl_moe") and self.quantization.method is not None

    @property
    def _is_data_parallel(self) -> bool:
        return self.asked.attention.ranks < self.asked.dense.ranks


class Sglang(Rules):
    name = "SGLang"
    maps_experts = False
    shuffled_kinds = ("gptq",)
    unchecked_types = *Rules.unchecked_types, "gemma4", "gpt_oss", "nemotron_h"

    def split(self) -> Split:
        return self.asked._replace(shared=None) if self._fuses_shared_experts() else self.asked

    def _fuses_shared_experts(self) -> bool:
        text, quantization = self.text, self.quantization
        if self.model_type == "qwen3_next":
            return text.get("shared_expert_intermediate_size") == text.get("moe_intermediate_size")
        if self.asked.experts.ranks > 1:
            return False
        if self.model_type in ("deepseek_v3", "kimi_k2", "glm_moe_dsa"):
            w4a16 = quantization.method == "compressed-tensors" and any(f.bits == 4 for _, f in quantization.rules)
            return (text.get("n_routed_experts"), text.get("n_shared_experts")) == (256, 1) and not w4a16
        if self.family.layout == "minimax_m3":
            return text.get("n_shared_experts") == 1 and quantization.method != "modelopt_mixed"
        if self.model_type == "glm4_moe_lite":
            return text.get("n_shared_experts") == 1
        return self.model_type in ("glm4_moe", "glm4v_moe")

    def offers_linear(self, part: Linear, weights: Format) -> bool:
        if weights == MXFP4 or (part.role == "indexer_key" and self.text.flag("indexer_rope_interleave")):
            return False
        return self.quantization.method != "gptq" or weights.group in _MARLIN_GROUPS

    def quantizer(self, part: Linear, n: int, weights: Format) -> Step | None:
        quantization = self.quantization
        if weights.kind == "fp8-block":
            # Only its DeepGEMM path asks for column-major scales, and then only for plain ones.
            column_major = quantization.dtype == "bf16" and n % 64 == 0 and not quantization.ue8m0
            return self._groups(part.k, scales="column" if column_major else "row", ue8m0=quantization.ue8m0)
        if weights.kind == "int8":  # It ignores a stored scale.
            return self._rows(part.k, weights)
        bypassed = quantization.method == "compressed-tensors" and "products" not in self.families
        return None if weights.static or bypassed else self._rows(part.k, weights)

    def offers_experts(self, part: Experts, weights: Format) -> bool:
        """Llama 4 weighs its experts' input instead of their output. 4-bit ones are taken from Marlin."""
        method = self.quantization.method
        if self.model_type == "llama4" or weights == MXFP4:
            return False
        if weights == NVFP4:
            return part.hidden % FP4_STEP == part.width % FP4_STEP == 0
        if method == "gptq":  # It holds the scales in fp16, and the down projection's for all ranks.
            return weights.symmetric and self.quantization.dtype == "fp16" and part.ranks == 1
        if method == "awq":
            return part.hidden % 128 == part.width % 64 == 0
        return weights.kind == "awq" or not weights.zeros

    def inside_own_experts(self, part: Experts, weights: Format) -> Iterator[Step]:
        if weights.kind == "fp8-block" and part.width % BLOCK == 0:
            yield self._groups(part.hidden)
            # Choices of other ranks' experts have rows too.
            yield self._groups(part.width)._replace(routed=part._replace(local=part.total))


_ENGINES: dict[str, type[Rules]] = {"vllm": Vllm, "sglang": Sglang}


def rules_of(engine: str) -> type[Rules]:
    if (name := str(engine).strip().lower()) not in _ENGINES:
        raise ValueError(f"--engine must be {' or '.join(_ENGINES)}, got {shown(engine)}")
    return _ENGINES[name]
