"""The plugins that route an inference engine's layers to our operators.

Engines call these entry points in every process, wanted or not, so this file imports only the standard library.
"""

import importlib
import logging
import os
from types import ModuleType

__all__: list[str] = []

FAMILIES = {
    "products": "fp8 and int8 linear layers",
    "quantization": "activation quantization",
    "grouped": "fp8 MoE layers",
    "packed": "4-bit linear layers",
    "heads": "QK norm, RoPE and the KV cache write",
    "norms": "norms and SiLU before unquantized inputs",
    "routing": "the choice of experts",
    "fp4": "MXFP4 and NVFP4 linear layers",
    "packed_experts": "4-bit MoE layers",
    "tensor_experts": "fp8 MoE layers with per-tensor scales",
    "linear": "unquantized linear layers",
}
DEFAULT_FAMILIES = tuple(family for family in FAMILIES if family != "tensor_experts")
"""What `1` stands for. The other one has not been timed against an engine's own kernels, so a user must name it."""
_ALL = {"1", "true", "yes", "on", "all"}
_NONE = {"0", "false", "no", "off", "none"}


def patch_sglang() -> None:
    _patch("SGLang", "tilefit.engines.sglang.plugin")


def patch_vllm() -> None:
    _patch("vLLM", "tilefit.engines.vllm.plugin")


def requested_families() -> tuple[str, ...]:
    """What TILEFIT_ENABLE asks for, in the order of `FAMILIES`."""
    words = set(os.environ.get("TILEFIT_ENABLE", "").lower().replace(",", " ").split())
    if words <= _NONE:
        return ()
    if unknown := words - _ALL - FAMILIES.keys():
        raise ValueError(
            f"TILEFIT_ENABLE must be 1 or a list of {', '.join(FAMILIES)}, but has {', '.join(sorted(unknown))}"
        )
    if words & _ALL:
        words.update(DEFAULT_FAMILIES)
    return tuple(family for family in FAMILIES if family in words)


def _patch(engine: str, adapter_name: str) -> None:
    """An adapter's `check` raises if a family's hooks have moved, and `install` returns the families that it routed."""
    try:
        families = requested_families()
        if not families:
            return
        adapter = importlib.import_module(adapter_name)
        routed = adapter.install(tuple(family for family in families if _fits(engine, adapter, family)))
    except Exception as error:
        _logger().warning("%s runs on its own kernels, because of %s: %s", engine, type(error).__name__, error)
        return
    replaced = ", ".join(FAMILIES[family] for family in routed) or "nothing"
    left = ", ".join([*(layers for family, layers in FAMILIES.items() if family not in routed), adapter.LEFT])
    untested = "" if adapter.RELEASE == adapter.TESTED_RELEASE else f" (tested with {adapter.TESTED_RELEASE})"
    _logger().info("in %s %s%s, replaced: %s; left: %s", engine, adapter.RELEASE, untested, replaced, left)


def _fits(engine: str, adapter: ModuleType, family: str) -> bool:
    try:
        adapter.check(family)
    except Exception as error:
        _logger().warning("%s keeps its %s, because of %s: %s", engine, FAMILIES[family], type(error).__name__, error)
        return False
    return True


def _logger() -> logging.Logger:
    """SGLang loads plugins before it sets logging up, and vLLM sets up only its own logger."""
    logger = logging.getLogger(__name__)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s tilefit (pid %(process)d): %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    return logger
