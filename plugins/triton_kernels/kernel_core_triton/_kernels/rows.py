# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Addressing the rows that `_layout.as_rows` describes. Rows are [ROWS, 1] and columns [1, BLOCK]."""

import triton
import triton.language as tl


@triton.jit
def tile_rows(tile, ROWS: tl.constexpr):
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def own_tile(rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's rows, columns and mask, in a launch with a program for every block of every row."""
    blocks = tl.cast((tl.cast(width, tl.int64) + BLOCK - 1) // BLOCK, tl.int32)
    row = tile_rows(tl.program_id(0) // blocks, ROWS)
    column = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, column, (row < rows) & (column < width)


@triton.jit
def row_offsets(row, sizes, strides):
    offset = 0
    for axis in tl.static_range(len(sizes) - 1, 0, -1):
        offset += row % sizes[axis] * strides[axis]
        row = row // sizes[axis]
    return offset + row * strides[0]


@triton.jit
def load(starts, step, column, mask, OTHER: tl.constexpr = 0.0):
    return tl.load(starts + column.to(tl.int64) * step, mask, OTHER).to(tl.float32)
