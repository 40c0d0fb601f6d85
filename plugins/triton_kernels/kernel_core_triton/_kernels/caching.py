# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""All between a layer's projections and its attention, in one launch: head norms, rotations, the cache's new places."""

import triton
import triton.language as tl

from .._buffers import Buffer
from .._draft import Draft
from .._launch import ceil_div
from .._layout import elementwise_tile, moving_strides, step_of
from .rope import turn_rows
from .rows import load, tile_rows


@triton.jit
def _move_heads(
    tile, x, x_strides, out, out_strides, gain, gain_step, cos, cos_strides, sin, sin_strides, tokens, seq, heads, past,
    eps, offset, DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. It goes `past` places further along in `out`."""
    row = tile_rows(tile, ROWS)
    head, position, sample, live = row % heads, row // heads % seq, row // heads // seq, row // heads < tokens
    x += sample * x_strides[0] + head * x_strides[1] + position * x_strides[2]
    out += sample * out_strides[0] + head * out_strides[1] + (past + position) * out_strides[2]
    if PAIRS > 0:
        cos += sample * cos_strides[0] + position * cos_strides[1]
        sin += sample * sin_strides[0] + position * sin_strides[1]
    rstd = 1.0
    if gain is not None:
        squares = tl.zeros([ROWS, BLOCK], tl.float32)
        for start in range(0, DIM, BLOCK):
            feature = start + tl.arange(0, BLOCK)[None, :]
            values = load(x, x_strides[3], feature, live & (feature < DIM))
            squares += values * values
        rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / DIM + eps)
    turn_rows(
        x, x_strides[3], out, out_strides[3], cos, cos_strides[2], sin, sin_strides[2], gain, gain_step, offset, rstd,
        live, 1.0, DIM, PAIRS, INTERLEAVED, ROWS, BLOCK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "seq", "heads", "key_heads", "past", "q_tiles", "k_tiles"])
def turn_and_store(
    q, k, v, turned, keys, values, cos, sin, q_gain, k_gain, q_strides, k_strides, v_strides, turned_strides,
    keys_strides, values_strides, cos_strides, sin_strides, gain_steps, tokens, seq, heads, key_heads, past, q_tiles,
    k_tiles, eps, offset, DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    if tile < q_tiles:
        _move_heads(
            tile, q, q_strides, turned, turned_strides, q_gain, gain_steps[0], cos, cos_strides, sin, sin_strides,
            tokens, seq, heads, 0, eps, offset, DIM, PAIRS, INTERLEAVED, ROWS, BLOCK,
        )  # fmt: skip
    elif tile < q_tiles + k_tiles:
        _move_heads(
            tile - q_tiles, k, k_strides, keys, keys_strides, k_gain, gain_steps[1], cos, cos_strides, sin, sin_strides,
            tokens, seq, key_heads, past, eps, offset, DIM, PAIRS, INTERLEAVED, ROWS, BLOCK,
        )  # fmt: skip
    else:
        _move_heads(
            tile - q_tiles - k_tiles, v, v_strides, values, values_strides, None, 0, cos, cos_strides, sin, sin_strides,
            tokens, seq, key_heads, past, eps, offset, DIM, 0, False, ROWS, BLOCK,
        )  # fmt: skip


def turned_queries(
    draft: Draft, q: Buffer, k: Buffer, v: Buffer, keys: Buffer, values: Buffer,
    cos: Buffer | None, sin: Buffer | None, interleaved: bool, q_norm: Buffer | None, k_norm: Buffer | None, eps: float,
    offset: float,
) -> Buffer:  # fmt: skip
    (batch, heads, seq, dim), (_, key_heads, total, _) = q.shape, keys.shape
    turned, pairs = draft.new_like(q), 0 if cos is None else cos.shape[2]
    tile = elementwise_tile(draft.tuning, pairs or dim)
    q_tiles, k_tiles = (ceil_div(batch * seq * count, tile.rows) for count in (heads, key_heads))
    draft.launch(
        turn_and_store, q_tiles + 2 * k_tiles, q, k, v, turned, keys, values, cos, sin, q_norm, k_norm,
        *map(moving_strides, (q, k, v, turned, keys, values)),
        *[(0, 0, 0) if each is None else moving_strides(each) for each in (cos, sin)],
        (step_of(q_norm), step_of(k_norm)), batch * seq, seq, heads, key_heads, total - seq, q_tiles, k_tiles, eps,
        offset, dim, pairs, interleaved, **tile.options,
    )  # fmt: skip
    return turned
