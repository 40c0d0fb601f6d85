"""Recognising Transformers' models without importing Transformers."""

import sys
from typing import TYPE_CHECKING, TypeGuard

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_OLDEST = (5, 27)


def is_pretrained(module: nn.Module) -> "TypeGuard[PreTrainedModel]":
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def holds_pretrained(model: nn.Module) -> bool:
    return any(map(is_pretrained, model.modules()))


def transformers_problem() -> str | None:
    version = sys.modules["transformers"].__version__
    major, minor = (int(each) for each in version.split(".")[:2])
    if major == _OLDEST[0] and minor >= _OLDEST[1]:
        return None
    return "it needs Transformers {0}, from {0}.{1} on, and this is {2}".format(*_OLDEST, version)
