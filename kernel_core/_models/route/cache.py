"""Room to grow behind a `DynamicCache`, whose own update copies every key for each new token.

The cache keeps its class and its layers, whose `keys` and `values` become views of one larger buffer. We only ever
append behind the views that we last handed out, so no tensor that a caller holds can change. After a crop, a reorder
or any other update the views are no longer ours, and the contents move to a new buffer.
"""

from collections.abc import Sequence
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

_STEP = 64  # capacities are multiples of this, so that strides, which are part of a call's signature, recur


class _Group:
    """The layers that keep the same number of positions. The buffer is [2 * layers, batch, heads, capacity, dim]."""

    def __init__(self, indices: list[int], layers: list[Any], window: int | None) -> None:
        self.indices, self.layers, self.window = indices, layers, window
        self.buffer: Tensor | None = None
        self.start = self.end = 0
        self.given: Sequence[Tensor | None] = ()

    def reserve(self, like: Tensor, heads: int, dim: int) -> Sequence[Tensor] | None:
        batch, seq, _ = like.shape
        held = [tensor for layer in self.layers for tensor in (layer.keys, layer.values)]
        buffer = self.buffer
        if (
            buffer is None
            or not all(map(is_, held, self.given))
            or self.end + seq > buffer.shape[3]
            or (buffer.shape[1], buffer.shape[2], buffer.shape[4]) != (batch, heads, dim)
            or (buffer.dtype, buffer.device) != (like.dtype, like.device)
            or (buffer.is_inference() and not torch.is_inference_mode_enabled())
        ):
            filled = [tensor for tensor in held if tensor is not None and tensor.numel()]
            past = filled[0].shape[-2] if filled else 0
            expected = ((batch, heads, past, dim), like.dtype, like.device)
            if len(filled) not in (0, len(held)) or any((t.shape, t.dtype, t.device) != expected for t in filled):
                return None
            capacity = -(-(past + seq) * 5 // (4 * _STEP)) * _STEP
            buffer = like.new_empty((len(held), batch, heads, capacity, dim))
            if filled:
                torch.stack(filled, out=buffer.narrow(3, 0, past))
            self.buffer, self.start, self.end, self.given = buffer, 0, past, held
        return buffer.narrow(3, self.start, self.end + seq - self.start).unbind()

    def commit(self, views: Sequence[Tensor], seq: int) -> None:
        assert self.buffer is not None
        self.end += seq
        if self.window and self.end - self.start >= self.window and not self.layers[0].record_past:
            self.start = self.end - self.window + 1
            views = self.buffer.narrow(3, self.start, self.window - 1).unbind()
        self.given = views
        for layer, keys, values in zip(self.layers, views[::2], views[1::2], strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
            if self.window:
                layer.cumulative_length += seq


class Store:
    """One cache's buffers. A step is `reserve`, the layers' writes, and `commit`; until then the cache is as it was."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = list(layers)
        self.windows = [getattr(layer, "sliding_window", None) for layer in layers]
        self.groups = []
        for window in dict.fromkeys(self.windows):
            indices = [index for index, each in enumerate(self.windows) if each == window]
            self.groups.append(_Group(indices, [layers[index] for index in indices], window))
        self._reserved: list[Sequence[Tensor]] = []

    def reserve(self, like: Tensor, heads: int, dim: int) -> Sequence[Tensor] | None:
        """Each layer's keys and values in turn, ending in places for `like`. None if the cache's do not suit it."""
        self._reserved = []
        for group in self.groups:
            views = group.reserve(like, heads, dim)
            if views is None:
                return None
            self._reserved.append(views)
        if len(self.groups) == 1:
            return self._reserved[0]
        ordered = {
            index: views[2 * place : 2 * place + 2]
            for group, views in zip(self.groups, self._reserved, strict=True)
            for place, index in enumerate(group.indices)
        }
        return [view for index in sorted(ordered) for view in ordered[index]]

    def commit(self, seq: int) -> None:
        for group, views in zip(self.groups, self._reserved, strict=True):
            group.commit(views, seq)


# Outside the caches, so that copying or pickling one takes nothing of ours along.
_stores: WeakKeyDictionary[DynamicCache, Store] = WeakKeyDictionary()


def store_for(cache: object, windows: Sequence[int | None]) -> Store | None:
    """None unless it is a plain `DynamicCache` that keeps what layers with these windows need."""
    if type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
        return None
    if not cache.layers and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers.extend(DynamicLayer() for _ in windows)  # type: ignore[no-untyped-call]
    store = _stores.get(cache)
    if store is None or store.layers != cache.layers:
        if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers):
            return None
        store = _stores[cache] = Store(cache.layers)
    if store.windows != windows and store.windows != [None] * len(windows):
        return None
    return store


def release(cache: object) -> None:
    """Transformers' own update is about to replace the views, and the buffer should go with them."""
    if type(cache) is DynamicCache:
        _stores.pop(cache, None)
