"""The built-in ops, one file to a family. Whatever is listed here is in `kernel_core.ops`, as `_composites` is."""

from .activations import gated_activation, softmax
from .attention import attention
from .experts import experts
from .linear import linear, quantized_linear
from .linear_loss import linear_cross_entropy
from .loss import cross_entropy
from .norms import add_rms_norm, layer_norm, rms_norm
from .quantized_matmul import quantized_matmul
from .rope import rope

__all__ = [
    "add_rms_norm", "attention", "cross_entropy", "experts", "gated_activation", "layer_norm", "linear",
    "linear_cross_entropy", "quantized_linear", "quantized_matmul", "rms_norm", "rope", "softmax",
]  # fmt: skip
