"""A padded batch's real positions, laid end to end as one sequence. Programs that `padding.py` rewrote call this."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import ops


class _Group(NamedTuple):
    """Sequences that are padded alike, and so attend in one call."""

    members: list[int]
    positions: Any  # an array of the real ones
    start: int  # its first row


def _unrepeated(mask: Tensor) -> Tensor:
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def _real_positions(mask: Tensor, batch: int, length: int) -> tuple[Any, bool]:
    """An array of which positions some query sees, and whether the mask says nothing more than that."""
    mask = _unrepeated(mask.detach())
    is_additive = mask.is_floating_point()
    # Models add the lowest finite number, which a position's bias then moves a little.
    shown = (~(mask < torch.finfo(mask.dtype).min / 2) if is_additive else mask).numpy()
    real = np.broadcast_to(shown.any(axis=(1, 2)), (batch, length))
    is_plain = bool((shown == real[:, None, None]).all())
    if not is_plain and shown.shape[2:] == (length, length) and not np.triu(shown, 1).any():
        return np.ones_like(real), False  # a decoder, whose last padding predicts the first token
    if is_additive and not is_plain and (real[:, None] & ~shown.any(axis=3)).any():
        return np.ones_like(real), False  # a query that a finite mask leaves no key weighs them all
    return real, is_plain and not (is_additive and ((mask != 0).numpy() & shown).any())


class Packing:
    """`mask` is attention's, with four dimensions. Padding is what it hides from every query."""

    def __init__(self, mask: Tensor, batch: int, length: int) -> None:
        real, self._is_plain = _real_positions(mask, batch, length)
        alike = defaultdict(list)
        for index, row in enumerate(real):
            alike[row.tobytes()].append(index)
        self._shape, self._groups, self.rows = (batch, length), [], 0
        for members in alike.values():
            if len(positions := np.flatnonzero(real[members[0]])):
                self._groups.append(_Group(members, positions, self.rows))
                self.rows += len(members) * len(positions)
        places = [(length * np.array(each.members)[:, None] + each.positions).ravel() for each in self._groups]
        self._places = torch.from_numpy(np.concatenate([np.empty(0, np.int64), *places]))

    def pack(self, x: Tensor) -> Tensor:
        """From `[batch or 1, length or 1, ...]` to `[1, rows, ...]`."""
        places = self._places
        if x.shape[:2] != self._shape:
            sequence, position = places // self._shape[1], places % self._shape[1]
            places = sequence % x.shape[0] * x.shape[1] + position % x.shape[1]
        return x.flatten(0, 1).index_select(0, places).unsqueeze(0).contiguous()

    def unpack(self, x: Tensor) -> Tensor:
        """With zeros for the padding."""
        padded = x.new_zeros(*self._shape, *x.shape[2:])
        padded.flatten(0, 1).index_copy_(0, self._places, x[0])
        return padded

    def attention(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dtype: torch.dtype, **options: Any) -> Tensor:
        """From `[1, heads, rows, dim]` to `[1, rows, heads, dim]`, each sequence by itself."""
        if not self.rows:  # their weights still get gradients, of zero
            return ops.attention(q, k, v, **options).transpose(1, 2)
        out = q.new_empty(1, self.rows, q.shape[1], v.shape[3], dtype=dtype)
        for group in self._groups:
            shape = len(group.members), len(group.positions)
            rows = slice(group.start, group.start + shape[0] * shape[1])
            queries, keys, values = (each[0, :, rows].unflatten(1, shape).transpose(0, 1) for each in (q, k, v))
            own = None if self._is_plain and not mask.requires_grad else _part_of(mask, group)
            attended = ops.attention(queries, keys, values, own, **options)
            out[0, rows].unflatten(0, shape).copy_(attended.transpose(1, 2))
        return out


def _part_of(mask: Tensor, group: _Group) -> Tensor:
    first, count = int(group.positions[0]), len(group.positions)
    has_gaps = group.positions[-1] >= first + count
    mask = mask if mask.requires_grad else _unrepeated(mask)
    for dim in (2, 3):
        if mask.shape[dim] > 1 and not has_gaps:
            mask = mask.narrow(dim, first, count)
    mask = mask if len(mask) == 1 else mask[group.members]
    for dim in (2, 3):
        if mask.shape[dim] > 1 and has_gaps:
            mask = mask.index_select(dim, torch.from_numpy(group.positions))
    return mask
