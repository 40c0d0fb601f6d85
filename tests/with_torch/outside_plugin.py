"""A whole plugin, on the public API alone, with a packed weight, a fused op and a gradient."""

from collections import Counter

import torch
from torch import Tensor

import kernel_core as kc

counts = Counter()


@kc.define_op("outside::norm_linear", composite=True)
def norm_linear(x: Tensor, gain: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return kc.ops.linear(kc.ops.rms_norm(x, gain, eps), weight)


def pack(weight):
    counts["packs"] += 1
    return weight.T.contiguous()


def packed(x, weight):
    return x @ weight


def forward(x, gain, weight, eps=1e-6):
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return (x @ (weight * gain).T) * scale, (x, gain, weight, scale)


def fused(x, gain, weight, eps=1e-6):
    return forward(x, gain, weight, eps)[0]


def backward(grads, saved, needs):
    counts["backward"] += 1
    (grad,), (x, gain, weight, scale) = grads, saved
    unit, inner = x * scale, grad @ weight
    return {
        "x": scale * (inner * gain - unit * (inner * gain * unit).mean(-1, keepdim=True)),
        "gain": (inner * unit).sum(0),
        "weight": grad.T @ (unit * gain),
    }


@kc.hookimpl
def provides_backend():
    return kc.Backend("outside", "cpu", api_version=2)


@kc.hookimpl
def kernel_for_op(op):
    gradient = kc.Gradient(forward, backward)
    return [
        kc.Kernel("linear", packed, prepare={"weight": pack}, dtypes=[torch.float32]),
        kc.Kernel(norm_linear, fused, gradient=gradient, accepts=lambda call: call["x"].ndim == 2),
    ]
