"""The built-in composite ops. Their bodies call other ops, so they stand above the dispatcher."""

from .blocks import attention_block, mlp_block

__all__ = ["attention_block", "mlp_block"]
