"""The `tilefit` command."""

from tilefit.cli.app import main

__all__ = ["main"]
