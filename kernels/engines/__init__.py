"""Plugins that route an inference engine's quantized layers to our operators."""
