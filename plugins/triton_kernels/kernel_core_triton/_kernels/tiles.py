# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The order in which programs take the tiles of a matrix product."""

import triton
import triton.language as tl

_BAND = tl.constexpr(8)


@triton.jit
def own_tiles(program, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Programs go down a band of row tiles before they move right, so those that run together share operands in L2."""
    per_band = _BAND * tl.cdiv(columns, COLUMNS)
    first, place = program // per_band * _BAND, program % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - first, _BAND)
    return first + place % height, place // height


@triton.jit
def own_rows_and_columns(program, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row_tile, column_tile = own_tiles(program, rows, columns, ROWS, COLUMNS)
    row = row_tile * ROWS + tl.arange(0, ROWS)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    return row.to(tl.int64), column.to(tl.int64)
