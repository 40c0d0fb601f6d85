"""What each op means: its parameters, checks, outputs, tolerance and sample inputs, one file to a family."""

from . import activations, attention, blocks, linear, loss, norms, quantized, rope

__all__ = ["activations", "attention", "blocks", "linear", "loss", "norms", "quantized", "rope"]
