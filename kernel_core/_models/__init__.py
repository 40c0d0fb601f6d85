"""Changing an existing model to call ops. `kernel_core` imports this on first use."""

from .kernelizing import kernelize, restore
from .reports import report

__all__ = ["kernelize", "report", "restore"]
