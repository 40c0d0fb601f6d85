"""Importing this lets Transformers' `from_pretrained` load models that `kernelize` quantized."""

from ._models import checkpoints as _checkpoints  # noqa: F401

__all__: list[str] = []
