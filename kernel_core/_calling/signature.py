"""A call's cache key. Two calls with one key must pass the same checks and get the same kernel."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from .. import _torch
from .._frozen import FrozenWeight, is_frozen, owners, values_of
from .._quantized import QuantizedWeight
from .._selection.scope import current, current_key, steered
from .._specs import alignment_of
from .._torch import ORDINARY_TYPES, any_autocast, fits_storage, interception, not_plain_memory
from .autocast import autocast_dtype

_PLAIN_TYPES = frozenset({type(None), bool, int, str, torch.dtype})


class _Uncacheable(Exception):
    """The value is no ordinary argument, so each call with it takes the full checks."""


def _value_key(value: Any) -> tuple[Any, ...]:
    value = values_of(value)
    kind = type(value)
    if kind in ORDINARY_TYPES:
        if value.layout != torch.strided or value.is_nested or not_plain_memory(value) or not fits_storage(value):
            raise _Uncacheable
        pointer = value.data_ptr()
        layout = value.shape, value.stride(), alignment_of(pointer)
        return *layout, value.dtype, value.device, value.requires_grad, is_frozen(value)
    if kind in _PLAIN_TYPES:
        return kind, value
    if kind is float:
        return kind, value or repr(value)  # 0.0 equals -0.0
    if kind is QuantizedWeight:
        return kind, value.shape, value.bits, value.group_size, _value_key(value.codes), _value_key(value.scales)
    if kind is list or kind is tuple:
        return kind, *map(_value_key, value)
    raise _Uncacheable


def _autocast_key(values: tuple[Any, ...]) -> Hashable:
    return tuple(
        _autocast_key(tuple(value)) if isinstance(value, (list, tuple)) else autocast_dtype(value.device.type)
        for value in values
        if isinstance(value, (torch.Tensor, QuantizedWeight, FrozenWeight, list, tuple))
    )


def python_signature(op: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
    """Arguments are keyed as they were passed, so a hit binds no names.

    None for a call that is never cached. Any other key vouches that its tensors are plain memory within their storage.
    """
    if interception():
        return None
    if _torch.function_modes():  # such as a default device: it would be called for each attribute that the key reads
        with _torch.without_function_modes():
            return signature(op, args, kwargs)
    values = (*args, *kwargs.values())
    try:
        keys = [_value_key(value) for value in values]
    except _Uncacheable:
        return None
    modes = torch.is_grad_enabled(), _torch.within_autograd(), any_autocast() and _autocast_key(values)
    return op, current_key(), *modes, *keys, *kwargs


signature: Callable[[object, tuple[Any, ...], dict[str, Any]], Hashable | None] = python_signature
# Only the native key can leave its sizes out; with the other, every miss takes the full checks.
without_sizes: Callable[[Hashable | None], bytes | None] = lambda key: None  # noqa: E731
connect: Callable[..., Callable[..., Any]] | None = None

# The native key, if the core was built with a compiler. It hands every unusual call to the Python one.
with suppress(ImportError):
    from . import _key as _native

    _types = (*ORDINARY_TYPES, QuantizedWeight, np.ndarray, FrozenWeight, owners)
    _state = (current, _torch.UNUSUAL_STATE, _torch.function_modes, _torch.AUTOGRAD_STATE, steered, *_torch.DUAL_LEVEL)
    _native.configure(_types, _torch.native_access(), *_state, signature)
    signature, without_sizes, connect = _native.signature, _native.without_sizes, _native.connect


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
    """A key under which a kernel can keep what it has worked out for a call, or None if the call has none.

    Calls with equal keys pass the same arguments in the same way, apart from their tensors' values and addresses.
    """
    return signature(None, args, kwargs)
