"""Activation quantization."""
