"""Each op in terms of an ONNX operator."""

import torch
from torch import Tensor

import kernel_core as kc

from ._engine import run


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, offset: float = 0.0) -> Tensor:
    scale = _ones(x) if weight is None else weight.float() + offset
    return run("RMSNormalization", x, scale, epsilon=eps)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    scale = _ones(x) if weight is None else weight
    return run("LayerNormalization", x, scale, *([] if bias is None else [bias]), epsilon=eps)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    return run("Softmax", x, axis=dim)


def _ones(x: Tensor) -> Tensor:
    """ONNX's norms have no form without a scale."""
    return x.new_ones(x.shape[-1], dtype=torch.float32)


_WITHIN_FLOAT32 = (torch.float32, torch.bfloat16, torch.float16)
KERNELS = [kc.Kernel(fn.__name__, fn, name="cpu", dtypes=_WITHIN_FLOAT32) for fn in (rms_norm, layer_norm, softmax)]
