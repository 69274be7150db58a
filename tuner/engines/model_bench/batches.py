"""The batches that a model is timed on."""

import random
from collections.abc import Sequence
from typing import Literal, NamedTuple

DECODE_BATCH_SIZES = 1, 16, 64, 256
TOKENS_PER_STEP = 8192
"""The most that vLLM takes in one step, which is its server's default on an H100."""
GENERATED_TOKENS = 32

_LONGEST_CONTEXT, _MOST_SEQUENCES = 512, 1024
_CONTEXT_TOKENS = 32768  # Over a whole batch, so that a large one does not time attention alone.


class Batch(NamedTuple):
    phase: Literal["decode", "prefill"]
    sequences: int
    length: int
    """Of each prompt."""

    @property
    def tokens(self) -> int:
        """In the step that is timed."""
        return self.sequences * (self.length if self.phase == "prefill" else 1)

    @property
    def cached_tokens(self) -> int:
        return self.sequences * (self.length + 2 * GENERATED_TOKENS)  # With room for rounding up to whole blocks.

    def prompts(self, vocabulary: int) -> list[list[int]]:
        """The same in every process."""
        draw = random.Random(f"{self.sequences} {self.length}")
        return [draw.choices(range(vocabulary), k=self.length) for _ in range(self.sequences)]


def batches_of(decode_sizes: Sequence[int]) -> list[Batch]:
    """The short prefill is too long for vLLM's CUDA graphs, so it shows the host's time. The long one fills a step."""
    if (largest := max(decode_sizes)) > _MOST_SEQUENCES:
        raise ValueError(f"--batch-sizes count sequences that decode at once: at most {_MOST_SEQUENCES}, got {largest}")
    decodes = [Batch("decode", size, min(_LONGEST_CONTEXT, _CONTEXT_TOKENS // size)) for size in sorted(decode_sizes)]
    return [*decodes, Batch("prefill", 1, 1024), Batch("prefill", 4, TOKENS_PER_STEP // 4)]
