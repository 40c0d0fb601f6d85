"""Recognising Transformers' models without importing Transformers."""

import gc
import sys
from itertools import compress
from typing import TYPE_CHECKING, TypeGuard

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_OLDEST = (5, 17)


def is_pretrained(module: nn.Module) -> "TypeGuard[PreTrainedModel]":
    loaded = sys.modules.get("transformers.modeling_utils")
    return loaded is not None and isinstance(module, loaded.PreTrainedModel)


def holds_pretrained(model: nn.Module) -> bool:
    return any(map(is_pretrained, model.modules()))


def pretrained_around(part: nn.Module) -> list[nn.Module]:
    """The live models that contain this one. A module knows nothing of its parents, so this asks the collector."""
    loaded = sys.modules.get("transformers.modeling_utils")
    if loaded is None or transformers_problem():
        return []
    if is_pretrained(part) and part.base_model is not part:  # with a head, it is a whole
        return []

    def holds_it(module: object) -> bool:  # another thread may be building this module
        children = list(getattr(module, "_modules", {}).values())
        return any(child is part or holds_it(child) for child in children)

    kinds, objects = [loaded.PreTrainedModel], gc.get_objects()
    for kind in kinds:
        kinds += kind.__subclasses__()
    models = compress(objects, map({*map(id, kinds)}.__contains__, map(id, map(type, objects))))  # a million of them
    return [*filter(holds_it, models)]


def transformers_problem() -> str | None:
    version = sys.modules["transformers"].__version__
    major, minor = (int(each) for each in version.split(".")[:2])
    if major == _OLDEST[0] and minor >= _OLDEST[1]:
        return None
    return "it needs Transformers {0}, from {0}.{1} on, and this is {2}".format(*_OLDEST, version)
