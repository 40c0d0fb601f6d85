"""Attention's gradient."""

from .natives import Passes

GRADIENTS: dict[str, Passes] = {}
