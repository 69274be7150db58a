"""Live peers: an engine's own kernels, checked against our reference and timed in the same race as ours."""

from .. import require_installed

ENGINES = {"vllm": "tilefit.tuner.engines.peers.vllm:ENGINE"}
"""Where each `Engine` is. They are named and not imported, so that a command can refuse bad input at once."""


def locate_engine(name: str) -> str:
    """Raises ValueError unless the engine has live peers and is installed."""
    if name not in ENGINES:
        raise ValueError(f"there are no live peers for the engine {name!r}, only for {', '.join(ENGINES)}")
    require_installed(name)
    return ENGINES[name]
