"""Gradients of the matrix products."""

from .natives import Passes

GRADIENTS: dict[str, Passes] = {}
