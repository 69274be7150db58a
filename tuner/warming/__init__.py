"""Compiling before serving."""
