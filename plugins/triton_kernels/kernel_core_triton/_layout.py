"""Tensors of any rank and strides as rows, and how rows are shared among programs."""

from dataclasses import dataclass
from typing import Any

from ._buffers import Buffer, Sizes
from ._launch import ceil_div, power_of_two
from ._target import Tuning

# Elements for each thread: two 16-byte loads of 16-bit values, both in flight before the first is used.
_PER_THREAD = 16
_LEAST_WARPS = 4


def as_rows(first: Buffer, *others: Buffer | None) -> tuple[Any, ...]:
    """For tensors that differ in their last size at most: the leading sizes, then each tensor's strides (or None).

    Leading dimensions are merged wherever every tensor allows, so contiguous rows cost a kernel no division.
    """
    strides = [each.strides if each else None for each in (first, *others)]
    present = [each for each in strides if each is not None]
    sizes: list[int] = []
    kept: list[int] = []  # of each merged run of dimensions, the innermost
    for axis, size in enumerate(first.shape[:-1]):
        if size == 1:
            continue
        if kept and all(each[kept[-1]] == size * each[axis] for each in present):
            sizes[-1], kept[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            kept.append(axis)
    narrow = first.shape[-1] == 1  # whose stride may be anything
    merged = [each and (*([each[axis] for axis in kept] or [0]), 1 if narrow else each[-1]) for each in strides]
    # No kernel reads the outermost size, and Triton would compile again for one that is 1 or a multiple of 16.
    return (0, *sizes[1:]), *merged


def moving_strides(tensor: Buffer) -> Sizes:
    """Zero along a size of 1. Such a stride may grow with a cache for nothing, and would make Triton compile again."""
    return tuple(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.strides, strict=True))


def step_of(vector: Buffer | None) -> int:
    return 0 if vector is None else vector.strides[0]


@dataclass(frozen=True)
class RowTile:
    """A program takes `rows` rows, `block` columns at a time. `wide` rows need more than one block."""

    rows: int
    block: int
    warps: int
    wide: bool

    def programs(self, rows: int, width: int = 1) -> int:
        return ceil_div(rows, self.rows) * ceil_div(width, self.block)

    @property
    def options(self) -> dict[str, int]:
        return {"ROWS": self.rows, "BLOCK": self.block, "num_warps": self.warps, "num_stages": 1}


def reducing_tile(tuning: Tuning, width: int, *, roomy: bool = False, least_rows: int = 1) -> RowTile:
    """Whole rows if the registers hold them. A `roomy` kernel keeps little for each column, so twice as many fit."""
    largest = tuning.row_warps * tuning.warp_size * _PER_THREAD // least_rows
    block = power_of_two(width)
    block = block if block <= largest * (1 + roomy) else largest
    rows = max(least_rows, _LEAST_WARPS * tuning.warp_size * _PER_THREAD // block)
    return RowTile(rows, block, min(tuning.row_warps, rows * block // (tuning.warp_size * _PER_THREAD)), width > block)


def elementwise_tile(tuning: Tuning, width: int) -> RowTile:
    """Small programs, so that even one token's row spreads over several processors."""
    elements = _LEAST_WARPS * tuning.warp_size * _PER_THREAD // 2
    block = min(power_of_two(width), elements)
    return RowTile(elements // block, block, _LEAST_WARPS, width > block)
