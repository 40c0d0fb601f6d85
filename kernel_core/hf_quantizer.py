"""Quantized models for Transformers' `from_pretrained`: importing this lets it load them, and `Config` makes them."""

import transformers as _transformers  # noqa: F401

from ._transformers.recognition import transformers_problem as _transformers_problem

if _problem := _transformers_problem():
    raise ImportError(f"cannot import kernel_core.hf_quantizer: {_problem}")

from ._models import loading as _loading  # noqa: F401
from ._transformers.config import Config

__all__ = ["Config"]
