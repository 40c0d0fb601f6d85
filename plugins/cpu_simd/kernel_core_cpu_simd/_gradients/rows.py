"""Gradients of the ops that treat each row by itself."""

from .natives import Passes

GRADIENTS: dict[str, Passes] = {}
