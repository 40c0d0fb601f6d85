"""Right kernels in plain torch, with the tiles, tails and special paths that native ones have.

Each function whose name begins with an op's belongs to that op's kernel, and calls no other op's.
"""

import math

import torch
from torch.nn import functional

# mypy: ignore-errors


def rms_norm(x, weight=None, eps=1e-6, offset=0.0):
    return rms_norm_forward(x, weight, eps, offset)[0]


def rms_norm_forward(x, weight=None, eps=1e-6, offset=0.0):
    wide, width = x.float(), x.shape[-1]
    total = torch.zeros(*x.shape[:-1], 1)
    for start in range(0, width, 4096):
        total = total + wide[..., start : start + 4096].square().sum(-1, keepdim=True)
    scale = torch.rsqrt(total / max(width, 1) + eps)
    out = wide * scale
    if weight is not None:
        out = out * (weight.float() + offset)
    return out.to(x.dtype).contiguous(), (x, weight, scale)


def rms_norm_backward(grads, saved, needs, offset=0.0):
    x, weight, scale = saved
    grad, unit, found = grads[0].float(), x.float() * scale, {}
    if "weight" in needs:
        found["weight"] = (grad * unit).sum_to_size(weight.shape)
    if "x" in needs:
        if weight is not None:
            grad = grad * (weight.float() + offset)
        found["x"] = scale * (grad - unit * (grad * unit).mean(-1, keepdim=True))
    return found


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    out = centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()
    if weight is not None:
        out = out * weight
    if bias is not None:
        out = out + bias
    return out.to(x.dtype).contiguous()


def softmax(x, dim=-1):
    if x.numel() == 0:
        return x.new_empty(x.shape)
    powers = (x.float() - x.float().amax(dim, keepdim=True)).exp()
    return (powers / powers.sum(dim, keepdim=True)).to(x.dtype).contiguous()


def gated_activation(gate, up, activation="silu"):
    wide = gate.float()
    if activation == "silu":
        share = torch.sigmoid(wide)
    elif activation == "gelu":
        share = 0.5 * torch.erfc(-wide / math.sqrt(2))
    else:
        share = torch.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))
    return (wide * share * up).to(gate.dtype).contiguous()


def rope(x, cos, sin, interleaved=False):
    pairs, out = cos.shape[-1], x.float().clone()
    if interleaved:
        left, right = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        left, right = slice(0, pairs), slice(pairs, 2 * pairs)
    a, b = x[..., left].float(), x[..., right].float()
    out[..., left] = a * cos - b * sin
    out[..., right] = b * cos + a * sin
    return out.to(x.dtype).contiguous()


def cross_entropy(logits, target, ignore_index=-100, reduction="mean"):
    wide, counted = logits.float(), target.long() != ignore_index
    chosen = wide.gather(1, torch.where(counted, target.long(), 0).unsqueeze(1)).squeeze(1)
    losses = torch.where(counted, wide.logsumexp(1) - chosen, 0.0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / counted.sum()


def linear_pack(weight):
    return weight.float().T.contiguous()


def linear(x, weight, bias=None):
    inputs, outputs = weight.shape
    rows = x.float().reshape(math.prod(x.shape[:-1]), inputs)
    if len(rows) == 1:
        out = (rows[0] @ weight).unsqueeze(0)
        if bias is not None:
            out = out + bias
    else:
        out = torch.zeros(len(rows), outputs)
        for row in range(0, len(rows), 256):
            for start in range(0, inputs, 2048):
                out[row : row + 256] += rows[row : row + 256, start : start + 2048] @ weight[start : start + 2048]
        if bias is not None:
            out = out + bias
    return out.to(x.dtype).reshape(*x.shape[:-1], outputs).contiguous()


def attention(q, k, v, mask=None, causal=False, scale=None, window=None, softcap=None):
    batch, heads, queries, dim = q.shape
    keys, group = k.shape[2], heads // k.shape[1]
    if queries * keys == 0:
        return q.new_zeros(batch, heads, queries, v.shape[3])
    if scale is None:
        scale = dim**-0.5
    k, v = k.float().repeat_interleave(group, 1), v.float().repeat_interleave(group, 1)
    scores = q.float() @ k.mT * scale
    behind = torch.arange(keys - queries, keys).unsqueeze(1) - torch.arange(keys)
    seen = torch.ones(scores.shape, dtype=torch.bool)
    if queries == 1:
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if window is not None:
            seen[..., : max(keys - window, 0)] = False
    else:
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        if window is not None:
            seen = seen & (behind < window)
        if causal:
            seen = seen & (behind >= 0)
    if mask is not None and mask.dtype == torch.bool:
        seen = seen & mask
    elif mask is not None:
        scores, seen = scores + mask, seen & (mask != -math.inf)
    scores, v = torch.where(seen, scores, -math.inf), torch.where(seen.any(2).unsqueeze(3), v, 0.0)
    top, total, out = torch.full((batch, heads, queries, 1), -1e30), 0.0, 0.0
    for start in range(0, keys, 2048):
        tile = scores[..., start : start + 2048]
        highest = torch.maximum(top, tile.amax(3, keepdim=True))
        powers, decay = (tile - highest).exp(), (top - highest).exp()
        total = total * decay + powers.sum(3, keepdim=True)
        out = out * decay + powers @ v[:, :, start : start + 2048]
        top = highest
    return torch.where(seen.any(3, keepdim=True), out / total, 0.0).to(q.dtype).contiguous()


def mlp_block_project(x, weight):
    if isinstance(weight, torch.Tensor):
        return x @ weight.float().T
    return x @ weight.dequantize().T


def mlp_block(x, norm_weight, gate_weight, up_weight, down_weight, eps=1e-6, activation="silu", quantize_input=False):
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * norm_weight
    gate, up = mlp_block_project(normed, gate_weight), mlp_block_project(normed, up_weight)
    if activation == "silu":
        gate = gate * torch.sigmoid(gate)
    else:
        gate = functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")
    return (wide + mlp_block_project(gate * up, down_weight)).to(x.dtype).contiguous()
