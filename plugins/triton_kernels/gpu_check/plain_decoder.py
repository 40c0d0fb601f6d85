"""Llama in plain torch, for a machine without a Transformers that `kernelize` supports."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .models import Model


@dataclass
class LayerCache:
    keys: Tensor
    values: Tensor


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-b, a], -1) * torch.cat([sin, sin], -1)


class Layer(nn.Module):
    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.dim = shape.dim
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(shape.width, 1e-6) for _ in range(2))
        self.q = nn.Linear(shape.width, shape.heads * shape.dim, bias=False)
        self.k, self.v = (nn.Linear(shape.width, shape.key_heads * shape.dim, bias=False) for _ in range(2))
        self.out = nn.Linear(shape.heads * shape.dim, shape.width, bias=False)
        self.gate, self.up = (nn.Linear(shape.width, shape.inner, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.inner, shape.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: LayerCache) -> Tensor:
        batch, tokens, _ = x.shape
        normed = self.attention_norm(x)
        q, k, v = (each(normed).view(batch, tokens, -1, self.dim).transpose(1, 2) for each in (self.q, self.k, self.v))
        q, k = _rotated(q, cos, sin), _rotated(k, cos, sin)
        cache.keys, cache.values = torch.cat([cache.keys, k], -2), torch.cat([cache.values, v], -2)
        causal = True if tokens > 1 else False  # noqa: SIM210 - torch takes no symbolic flag
        attended = F.scaled_dot_product_attention(
            q, cache.keys, cache.values, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )
        x = x + self.out(attended.transpose(1, 2).reshape(batch, tokens, -1))
        normed = self.mlp_norm(x)
        out: Tensor = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return out


class PlainDecoder(nn.Module):
    """Takes a prompt, and then one token at a time."""

    def __init__(self, shape: Model, layers: int) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(layers))
        self.norm = nn.RMSNorm(shape.width, 1e-6)
        self.lm_head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, ids: Tensor, cache: list[LayerCache] | None) -> tuple[Tensor, list[LayerCache]]:
        x, dim = self.embed_tokens(ids), self.shape.dim
        if cache is None:
            empty = len(ids), self.shape.key_heads, 0, dim
            cache = [LayerCache(x.new_empty(empty), x.new_empty(empty)) for _ in self.layers]
        past = cache[0].keys.shape[2]
        positions = torch.arange(past, past + ids.shape[1], device=ids.device)
        angles = positions[None, None, :, None] * 10_000.0 ** (torch.arange(0, dim, 2, device=ids.device) / -dim)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer, own in zip(self.layers, cache, strict=True):
            x = layer(x, cos, sin, own)
        return self.lm_head(self.norm(x)), cache
