"""A call's cache key. Two calls with one key must pass the same checks and get the same kernel."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from .._quantized import QuantizedWeight
from .._selection.scope import current
from .._specs import alignment_of
from .._torch import ORDINARY_TYPES, any_autocast, fits_storage, interception, not_plain_memory
from .autocast import autocast_dtype

_PLAIN_TYPES = frozenset({type(None), bool, int, str, torch.dtype})


class _Uncacheable(Exception):
    """The value is no ordinary argument, so each call with it takes the full checks."""


def _key(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind in ORDINARY_TYPES:
        if value.layout != torch.strided or value.is_nested or not_plain_memory(value) or not fits_storage(value):
            raise _Uncacheable
        pointer = value.data_ptr()
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad, alignment_of(pointer)
    if kind in _PLAIN_TYPES:
        return kind, value
    if kind is float or isinstance(value, (np.number, np.bool_)):
        return kind, value or repr(value)  # 0.0 equals -0.0
    if kind is QuantizedWeight:
        return kind, value.shape, value.bits, value.group_size, _key(value.codes), _key(value.scales)
    if kind is list or kind is tuple:
        return kind, *map(_key, value)
    raise _Uncacheable


def _autocast_key(values: tuple[Any, ...]) -> Hashable:
    return tuple(
        _autocast_key(tuple(value)) if isinstance(value, (list, tuple)) else autocast_dtype(value.device.type)
        for value in values
        if isinstance(value, (torch.Tensor, QuantizedWeight, list, tuple))
    )


def signature(op: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
    """None for a call that is never cached. Arguments are keyed as they were passed, so a hit binds no names."""
    if interception():
        return None
    values = (*args, *kwargs.values())
    try:
        keys = [_key(value) for value in values]
    except _Uncacheable:
        return None
    return op, current.get(), torch.is_grad_enabled(), any_autocast() and _autocast_key(values), *keys, *kwargs
