"""Benchmarks that need an inference engine. It is imported only in processes that can be killed."""

import importlib.util

OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}
"""Without these, vLLM looks up its own address, listens on it, and reports usage."""


def require_installed(engine: str) -> None:
    if importlib.util.find_spec(engine) is None:
        raise ValueError(
            f"{engine} is not installed here; install tilefit into the engine's environment, and run it there"
        )
