"""Compares a real model's perplexity through the plugins' fused operators with that through the unfused ones.

    python benchmarks/perplexity.py [--model HUB_ID_OR_FOLDER] [--quant FORMAT ...] [--tokens N]

It needs `transformers` and a Llama or Qwen3 model in 16 bits, whose weights it rounds to each format. Without a GPU,
set TRITON_INTERPRET=1. The text is from Python's language reference, in the standard library.
"""

import argparse
import contextlib
import math
import pydoc_data.topics
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from tilefit import kernels
from tilefit.engines import quantized_linear
from tilefit.engines.quantized_mlp import normed_quantized_mlp
from tilefit.kernels.core.device import INTERPRETING
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.formats.fp8 import BLOCK

FORMATS = "fp8", "int8", "fp8-block"
TOPICS = "objects", "execmodel", "types"


def padded(x: Tensor, axes: int = 1) -> Tensor:
    """With zeros up to whole blocks along its last axes, which small models' sizes are not."""
    return F.pad(x, [each for size in x.shape[: -axes - 1 : -1] for each in (0, -size % BLOCK)])


def padded_norm(norm: Any) -> tuple[Tensor, float]:
    """Gains and an epsilon that undo what the padding does to the mean square."""
    share = len(norm.weight) / len(padded(norm.weight))
    return padded(norm.weight * math.sqrt(share)), norm.variance_epsilon * share


class Projection:
    """Linear layers that read one input, as the one quantized layer that an engine makes of them."""

    def __init__(self, quant: str, *modules: Any) -> None:
        if any(module.bias is not None for module in modules):
            raise ValueError("the model's linear layers must have no biases")
        parts = [padded(module.weight.float(), 2) for module in modules]
        self._parts = [(len(part), module.out_features) for part, module in zip(parts, modules, strict=True)]
        weight = torch.cat(parts)
        rows, columns = (BLOCK, BLOCK) if quant == "fp8-block" else (1, weight.shape[1])
        blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / (127 if quant == "int8" else 448)
        codes = (blocks / scales).view(weight.shape)
        codes, scales = codes.round().to(torch.int8) if quant == "int8" else codes.to(FP8), scales[:, 0, :, 0]
        if quant == "fp8-block":
            self._plain, self._normed = quantized_linear.blockwise_linear, quantized_linear.normed_blockwise_linear
            self.operands: tuple[Tensor | None, ...] = codes, scales
        else:
            self._plain, self._normed = quantized_linear.per_token_linear, quantized_linear.normed_per_token_linear
            self.operands = codes.T, scales, None

    def __call__(self, x: Tensor) -> Tensor:
        return self._plain(x, *self.operands, False)

    def after_norm(self, x: Tensor, residual: Tensor, norm: Any, fused: bool) -> tuple[Tensor, Tensor]:
        """The product and the new residual."""
        gains, eps = padded_norm(norm)
        if fused:
            return self._normed(x, residual, gains, eps, *self.operands)
        total = x.float() + residual.float()
        return self(F.rms_norm(total, gains.shape, gains.float(), eps).to(x.dtype)), total.to(x.dtype)

    def split(self, out: Tensor) -> list[Tensor]:
        """Each layer's own columns."""
        parts = out.split([width for width, _ in self._parts], 1)
        return [part[:, :width] for part, (_, width) in zip(parts, self._parts, strict=True)]


def attend(attention: Any, query: Tensor, key: Tensor, value: Tensor, table: Tensor, fused: bool) -> Tensor:
    """`table` has each position's cosines, and then its sines."""

    def heads(x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, attention.head_dim)).transpose(0, 1)

    def rotated(x: Tensor) -> Tensor:
        (a, b), (cos, sin) = x.float().chunk(2, -1), table.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    if not hasattr(attention, "q_norm"):
        query, key = rotated(heads(query)), rotated(heads(key))
    elif fused:
        norms = attention.q_norm.weight, attention.k_norm.weight, attention.q_norm.variance_epsilon
        query, key = map(
            heads, kernels.qk_norm_rope(query, key, *norms, torch.arange(len(table)).to(key.device), table)
        )
    else:
        query, key = rotated(attention.q_norm(heads(query))), rotated(attention.k_norm(heads(key)))
    out = F.scaled_dot_product_attention(query, key, heads(value), is_causal=True, enable_gqa=True)
    return out.transpose(0, 1).flatten(1)


def quantized_logits(model: Any, ids: Tensor, quant: str, fused: bool) -> Tensor:
    decoder = model.model
    x = padded(decoder.embed_tokens(ids))
    residual = torch.zeros_like(x)
    cos, sin = decoder.rotary_emb(x.float(), torch.arange(len(ids), device=ids.device)[None])
    table = torch.cat([each[0].chunk(2, -1)[0] for each in (cos, sin)], -1)
    for layer in decoder.layers:
        attention, mlp = layer.self_attn, layer.mlp
        qkv = Projection(quant, attention.q_proj, attention.k_proj, attention.v_proj)
        x, residual = qkv.after_norm(x, residual, layer.input_layernorm, fused)
        query, key, value = qkv.split(x)
        x = Projection(quant, attention.o_proj)(padded(attend(attention, query, key, value, table, fused)))
        up, down = Projection(quant, mlp.gate_proj, mlp.up_proj), Projection(quant, mlp.down_proj)
        if fused:
            norm, weights = padded_norm(layer.post_attention_layernorm), (*up.operands[:2], *down.operands[:2])
            x, residual = normed_quantized_mlp(x, residual, *norm, *weights, quant == "fp8-block")
        else:
            x, residual = up.after_norm(x, residual, layer.post_attention_layernorm, fused)
            gate, value = x.chunk(2, 1)
            x = down(F.silu(gate) * value)
    return model.lm_head(decoder.norm((x + residual)[:, : model.config.hidden_size]))


def scores(logits: Tensor, original: Tensor, ids: Tensor) -> tuple[Tensor, float]:
    """Each token's loss, and the mean KL divergence from the `original` logits, which is far less noisy."""
    ours, theirs = (each[:-1].float().log_softmax(1) for each in (logits, original))
    divergence = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    return F.nll_loss(ours, ids[1:], reduction="none"), divergence.item()


def report(model: Any, ids: Tensor, formats: Sequence[str]) -> None:
    original = model(ids[None]).logits[0]
    losses, _ = scores(original, original, ids)
    print(f"{len(ids)} tokens; perplexity in transformers, in bf16: {losses.mean().exp():.2f}")
    print("format     unfused    fused  difference ± standard error  KL, unfused  KL, fused")
    for quant in formats:
        (unfused, unfused_kl), (fused, fused_kl) = (
            scores(quantized_logits(model, ids, quant, fused), original, ids) for fused in (False, True)
        )
        change = fused - unfused
        difference = f"{change.mean().expm1():+.2%} ± {change.std() / math.sqrt(len(change)):.2%}"
        perplexities = f"{unfused.mean().exp():8.2f} {fused.mean().exp():8.2f}"
        print(f"{quant:<9} {perplexities} {difference:>28} {unfused_kl:12.4f} {fused_kl:10.4f}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quant", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_args()
    if not (INTERPRETING or torch.cuda.is_available()):
        sys.exit("Without a GPU the operators would only run their references; set TRITON_INTERPRET=1.")
    device = "cpu" if INTERPRETING else "cuda"
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    if model.config.model_type not in ("llama", "qwen3"):
        sys.exit(f"The model must be a Llama or a Qwen3, but its type is {model.config.model_type}.")
    text = " ".join(word for topic in TOPICS for word in pydoc_data.topics.topics[topic].split())
    ids = AutoTokenizer.from_pretrained(options.model).encode(text, truncation=True, max_length=options.tokens)
    with contextlib.ExitStack() as stack:
        if INTERPRETING:  # It pays for each tile, whatever its size.
            for kernel in "norm_quant", "token_quant", "group_quant", "norm_rope":
                stack.enter_context(kernels.override(kernel, block=8192))
        report(model.to(device), torch.tensor(ids, device=device), options.quant)


if __name__ == "__main__":
    main()
