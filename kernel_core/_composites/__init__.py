"""The built-in composite ops. Their bodies call other ops, so they stand above the dispatcher."""

from .blocks import attention_block, mlp_block
from .cached_attention import cached_attention
from .feed_forward import feed_forward
from .projections import linear_add, low_rank_add, norm_linear, norm_qkv

__all__ = [
    "attention_block",
    "cached_attention",
    "feed_forward",
    "linear_add",
    "low_rank_add",
    "mlp_block",
    "norm_linear",
    "norm_qkv",
]
