"""Tunes an engine's own Triton MoE kernel, and writes the config files that the engine loads."""

ENGINES = {"vllm": f"{__name__}.vllm:Vllm", "sglang": f"{__name__}.sglang:Sglang"}
"""Where each `MoeEngine` is. They are named and not imported, so that a command can refuse bad input at once."""

MEASURER = f"{__name__}.measurer:EngineMeasurer"

USUAL_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
"""Those of the files that both engines ship."""

TRIALS = 24
