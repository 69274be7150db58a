"""Swaps a language model's linear layers for fp8 ones, records its traffic, tunes that, and checks its logits.

    python examples/transformers_fp8.py [--model HUB_ID_OR_FOLDER] [--layers N] [--tokens N] [--trials N]

It needs `transformers`. Without a GPU the kernels run in Triton's interpreter, so the defaults are then small.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported.

from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

from tilefit import kernels, tuner  # noqa: E402

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
TEXT = (
    "The capital of France is Paris, and the capital of Italy is Rome. Both cities grew up beside a river, and both "
    "are visited by millions of people every year, who come for their museums, their food and their long history."
)
# Rounding to fp8 is chaotic, so two right implementations differ in which errors they make, but not in their size.
ALLOWED_OVER_PYTORCH = 1.5


def quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / FP8_MAX
    return (x.float() / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8), scales


class Fp8Linear(torch.nn.Module):
    """A linear layer with a scale for each output channel, whose input is quantized token by token."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.codes, self.scales = quantize_rows(linear.weight)
        self.bias = linear.bias
        self.in_pytorch = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2)
        return (self.with_pytorch(rows) if self.in_pytorch else self.with_tilefit(rows)).unflatten(0, x.shape[:-1])

    def with_tilefit(self, rows: torch.Tensor) -> torch.Tensor:
        codes = rows.new_empty(rows.shape, dtype=FP8)
        scales = rows.new_empty(len(rows), 1, dtype=torch.float32)
        kernels.sgl_per_token_quant_fp8(rows, codes, scales)
        return kernels.fp8_scaled_mm(codes, self.codes.T, scales, self.scales, rows.dtype, self.bias)

    def with_pytorch(self, rows: torch.Tensor) -> torch.Tensor:
        codes, scales = quantize_rows(rows)
        out = (codes.float() @ self.codes.float().T) * scales * self.scales.T
        return (out if self.bias is None else out + self.bias).to(rows.dtype)


def swap_linears(model: torch.nn.Module, layers: int | None) -> list[Fp8Linear]:
    """Within the first decoder layers. The output layer stays as it is, as in published fp8 checkpoints."""
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))[:layers]
    for parent in list(blocks.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, Fp8Linear(child))
    return [module for module in blocks.modules() if isinstance(module, Fp8Linear)]


def token_ids(name: str, vocabulary: int, count: int) -> torch.Tensor:
    if Path(name).is_dir() and not any(Path(name).glob("tokenizer*")):
        print(f"{name} has no tokenizer, so the tokens are random")
        return torch.randint(vocabulary, (1, count), generator=torch.Generator().manual_seed(0))
    return AutoTokenizer.from_pretrained(name)(" ".join([TEXT] * count), return_tensors="pt").input_ids[:, :count]


def logits_of(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    """Of the whole text, which is a prefill, and then of its last token alone, which has a decode step's shapes."""
    return torch.cat([model(tokens, use_cache=False).logits[0].float() for tokens in (ids, ids[:, -1:])])


def compare(label: str, logits: torch.Tensor, original: torch.Tensor) -> float:
    """Prints and returns the relative error. A token's mean logit changes no probability, so it is taken out."""
    logits, original = (each - each.mean(1, keepdim=True) for each in (logits, original))
    error = ((logits - original).norm() / original.norm()).item()
    same = (logits.argmax(1) == original.argmax(1)).sum().item()
    print(f"{label:<18} logits differ from bf16 by {error:.2%}; same top token at {same} of {len(logits)} positions")
    return error


def summary(problems: list[dict]) -> str:
    launches, missed = (sum(row[key] for row in problems) for key in ("count", "missed"))
    return f"{launches} launches of {len(problems)} problems; {missed} missed the database"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--layers", type=int, default=None if ON_GPU else 1, help="swap only this many layers")
    parser.add_argument("--tokens", type=int, default=128 if ON_GPU else 16, help="the length of the text")
    parser.add_argument("--trials", type=int, default=30 if ON_GPU else 2, help="configs to try for each problem")
    arguments = parser.parse_args()
    for name, value in vars(arguments).items():
        if isinstance(value, int) and value < 1:
            parser.error(f"--{name} must be at least 1")
    return arguments


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    device = "cuda" if ON_GPU else "cpu"
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
    ids = token_ids(arguments.model, model.config.vocab_size, arguments.tokens).to(device)
    original = logits_of(model, ids)

    linears = swap_linears(model, arguments.layers)
    if not linears:
        raise SystemExit(f"those layers of {arguments.model} have no torch.nn.Linear to swap")
    print(f"swapped {len(linears)} linear layers for fp8 ones")

    with tempfile.TemporaryDirectory() as folder:
        traffic = Path(folder, "traffic.jsonl")
        with kernels.record(traffic) as before:
            untuned = logits_of(model, ids)
        print("before tuning:", summary(before.problems))
        tuner.tune(workload=traffic, trials=arguments.trials)
    with kernels.record() as after:
        tuned = logits_of(model, ids)
    print("after tuning: ", summary(after.problems))

    for linear in linears:
        linear.in_pytorch = True
    allowed = ALLOWED_OVER_PYTORCH * compare("fp8 in PyTorch", logits_of(model, ids), original)
    errors = compare("tilefit, untuned", untuned, original), compare("tilefit, tuned", tuned, original)
    if not all(error <= allowed for error in errors):
        raise SystemExit(f"FAILED: the logits should differ by at most {allowed:.2%}")
    print("OK: the logits are as close as fp8 allows")


if __name__ == "__main__":
    main()
