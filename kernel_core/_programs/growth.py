"""`holder.tensor = cat(holder.tensor, new)`, without the copy: a cache that grows in place.

The new tensor is a view of a buffer with room to spare. The next one shares that buffer only if nothing else can see
the old one, so the sharing never shows. Spare room holds zeros, since saving a view writes all of its buffer.
"""

import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._torch import holders_of

_STEP = 64  # capacities are multiples of this, so that strides, which are part of a call's signature, recur
_MARK = "_kernel_core_room"


@dataclass(slots=True)
class _Room:
    """On the storage of a buffer."""

    form: tuple[Any, ...]  # its dtype, strides and other dimensions
    capacity: int
    filled: int


@lru_cache(maxsize=64)
def _shared(form: tuple[Any, ...]) -> tuple[Any, ...]:
    """One object for all layers, which then stays in the CPU's caches."""
    return form


def exact(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The first of a series, for the program to fill. A prompt's cache may never grow, so it has no room."""
    return torch.empty(shape, dtype=dtype, device=device)


def _with_room(shape: tuple[int, ...], dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """With a quarter to spare behind it."""
    length = shape[dim]
    capacity = -(-length * 5 // (4 * _STEP)) * _STEP
    buffer = torch.empty((*shape[:dim], capacity, *shape[dim + 1 :]), dtype=dtype, device=device)
    buffer.narrow(dim, length, capacity - length).zero_()
    form = _shared((dtype, buffer.stride(), shape[:dim], shape[dim + 1 :]))
    vars(buffer.untyped_storage())[_MARK] = _Room(form, capacity, length)
    return buffer.as_strided(shape, buffer.stride())


def _references(table: dict[Any, Tensor], key: Any) -> int:
    return sys.getrefcount(table[key])


_ALONE = _references({0: object()}, 0)  # type: ignore[dict-item]


def grown(table: dict[Any, Tensor], key: Any, shape: tuple[int, ...], dim: int) -> Tensor:
    """`table[key]` in the longer `shape`, for the program to fill and to put in its place."""
    is_alone = _references(table, key) == _ALONE
    old = table[key]
    storage, strides, past = old.untyped_storage(), old.stride(), old.shape[dim]
    room: _Room | None = vars(storage).get(_MARK)
    if is_alone and room and room.form == (old.dtype, strides, shape[:dim], shape[dim + 1 :]):
        start = old.storage_offset() // strides[dim]
        end = start + shape[dim]
        fits = end <= room.capacity <= 2 * shape[dim] + _STEP
        is_seen = holders_of(old, storage) or (old.is_cpu and storage.is_shared())  # by another process
        if fits and not is_seen and (not old.is_inference() or torch.is_inference_mode_enabled()):
            if room.filled > end:  # it was cropped
                old.as_strided((*shape[:dim], room.filled - start, *shape[dim + 1 :]), strides).narrow(
                    dim, past, room.filled - start - past
                ).zero_()
            room.filled = end
            return old.as_strided(shape, strides)
    new = _with_room(shape, dim, old.dtype, old.device)
    new.narrow(dim, 0, past).copy_(old)
    return new
