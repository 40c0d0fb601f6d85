# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Forward `attention` by online softmax: over tiles of queries or, when there are few, also over shares of the keys."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from .._buffers import Buffer
from .._draft import Draft
from .._launch import ceil_div, power_of_two
from .._layout import moving_strides
from .._target import Tiles, tile_for
from .softmax import NEVER, finite_or_zero, tanh

_RESIDENT_WARPS = 8
_MOST_SPLITS = 32
_LEAST_KEYS_IN_A_SPLIT = 256  # fewer would not repay the launch that joins the splits
_SCANNED = tl.constexpr(2048)  # entries of a mask's row at once


@triton.jit
def _read_mask(mask, step, key, stored):
    """Which keys it allows, and what it adds to their scores. Booleans come as bytes."""
    given = tl.load(mask + key.to(tl.int64) * step, stored, 0)
    if given.dtype == tl.uint8:
        allowed, added = given != 0, -0.0
    else:
        added = given.to(tl.float32)
        allowed = stored & (added != NEVER)
    return allowed, added


@triton.jit
def _allowed_range(mask, step, keys):
    """From the first key that a row of a mask allows, to past the last."""
    first, last = tl.full([_SCANNED], 2**30, tl.int32), tl.zeros([_SCANNED], tl.int32)
    for start in range(0, keys, _SCANNED):
        key = start + tl.arange(0, _SCANNED)
        allowed = _read_mask(mask, step, key, key < keys)[0]
        first, last = tl.where(allowed, tl.minimum(first, key), first), tl.where(allowed, key + 1, last)
    return tl.min(first), tl.max(last)


@triton.jit(do_not_specialize=["bundles", "sharing", "queries", "keys", "reach", "window", "splits"])
def attend(
    q, k, v, mask, out, statistics, q_strides, k_strides, v_strides, mask_strides, bundles, sharing, queries, keys,
    mask_keys, reach, window, splits, scale, softcap, BY_QUERY: tl.constexpr, MERGED: tl.constexpr,
    BUNDLE: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, V_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A tile's rows are (query, head) pairs of `BUNDLE` heads, which read their common keys once.

    A sample has `bundles` bundles, and `sharing` of them use one key head. The query at position p sees the keys after
    p - `window`, up to p + `reach`. With `statistics`, `out` takes each split's sums before their division.
    A `MERGED` result has heads within queries.

    A mask that is not `BY_QUERY` is one row for the whole tile, and the splits share only the range that it allows. So
    a cache of fixed capacity has its length read on the device, and one launch, or one graph, serves every step.
    """
    tiles = tl.cdiv(queries * BUNDLE, ROWS)
    program = tl.program_id(0)
    first_row = (tiles - 1 - program % tiles) * ROWS  # late queries see the most keys, so they start first
    split = program // tiles % splits
    bundle = (program // tiles // splits % bundles).to(tl.int64)
    sample = (program // tiles // splits // bundles).to(tl.int64)
    row = first_row + tl.arange(0, ROWS)[:, None]
    query, head = row // BUNDLE, bundle * BUNDLE + row % BUNDLE
    live, position = query < queries, query + (keys - queries)
    feature, v_feature = tl.arange(0, DIM_BLOCK)[None, :].to(tl.int64), tl.arange(0, V_BLOCK)[None, :].to(tl.int64)

    # Without a mask, some row sees each key in this range: nothing else is read, such as a cache's unwritten part.
    low = tl.maximum(first_row // BUNDLE + (keys - queries) - window + 1, 0)
    high = tl.minimum(tl.minimum((first_row + ROWS - 1) // BUNDLE, queries - 1) + (keys - queries) + reach + 1, keys)
    if mask is not None:
        mask += sample * mask_strides[0] + bundle * mask_strides[1]
        if BY_QUERY:
            mask += query.to(tl.int64) * mask_strides[2]
        else:
            first, last = _allowed_range(mask, mask_strides[3], mask_keys)
            low, high = tl.maximum(low, tl.minimum(first, keys)), tl.minimum(high, last)
    blocks = tl.cdiv(tl.cdiv(tl.maximum(high, low), KEYS) - low // KEYS, splits)  # in each split
    begin = (low // KEYS + split * blocks) * KEYS
    end = tl.minimum(begin + blocks * KEYS, high)

    q += sample * q_strides[0] + head * q_strides[1] + query.to(tl.int64) * q_strides[2]
    asked = tl.load(q + feature * q_strides[3], live & (feature < DIM), 0.0)
    index = tl.arange(0, KEYS)
    k += sample * k_strides[0] + bundle // sharing * k_strides[1]
    v += sample * v_strides[0] + bundle // sharing * v_strides[1]
    k_offsets = index[:, None].to(tl.int64) * k_strides[2] + feature * k_strides[3]
    v_offsets = index[:, None].to(tl.int64) * v_strides[2] + v_feature * v_strides[3]

    peak, total = tl.full([ROWS, 1], NEVER, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    sums = tl.zeros([ROWS, V_BLOCK], tl.float32)
    # From zero: after the scan, Triton would lose the alignment of a loop from `begin`, and load single elements.
    for block in range(tl.cdiv(end - begin, KEYS)):
        start = begin + block * KEYS
        key, done = tl.multiple_of(start, KEYS) + index, tl.cast(start, tl.int64)
        wanted = ((key >= low) & (key < end))[:, None]
        # A weight of zero times NaN is NaN, so values that no row sees are not loaded, or else are cleared.
        if mask is not None and not BY_QUERY:
            wanted &= _read_mask(mask, mask_strides[3], key[:, None], wanted)[0]
        key_block = tl.load(k + done * k_strides[2] + k_offsets, wanted & (feature < DIM), 0.0)
        values = tl.load(v + done * v_strides[2] + v_offsets, wanted & (v_feature < V_DIM), 0.0)
        scores = tl.dot(asked, tl.trans(key_block), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * tanh(scores * (1.0 / softcap))
        key = key[None, :]
        visible = (key > position - window) & (key < tl.minimum(position + reach + 1, end))
        if mask is not None:
            stored = key < mask_keys
            if BY_QUERY:
                stored &= live
            allowed, added = _read_mask(mask, mask_strides[3], key, stored)
            visible &= allowed
            scores += added
            if BY_QUERY:
                values = tl.where(tl.max(visible.to(tl.int32), 0)[:, None] > 0, values, 0.0)
        scores = tl.where(visible, scores, NEVER)
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shift = finite_or_zero(higher)
        weights, fading = tl.exp(scores - shift), tl.exp(peak - shift)
        total = total * fading + tl.sum(weights, 1, keep_dims=True)
        sums = tl.dot(weights.to(values.dtype), values, sums * fading, input_precision="ieee")
        peak = higher

    if MERGED:
        place = ((sample * queries + query) * bundles * BUNDLE + head) * splits + split
    else:
        place = ((sample * bundles * BUNDLE + head) * queries + query) * splits + split
    if statistics is None:
        sums = tl.where(total == 0.0, 0.0, sums * (1.0 / total))
    else:
        tl.store(statistics + 2 * place, peak, live)
        tl.store(statistics + 2 * place + 1, total, live)
    tl.store(out + place * V_DIM + v_feature, sums, live & (v_feature < V_DIM))


@triton.jit(do_not_specialize=["splits"])
def join_splits(partials, statistics, out, splits, V_DIM: tl.constexpr, V_BLOCK: tl.constexpr, SPLITS: tl.constexpr):
    row, split, feature = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None], tl.arange(0, V_BLOCK)[None, :]
    place, used = row * splits + split, split < splits
    peaks = tl.load(statistics + 2 * place, used, NEVER)
    weights = tl.exp(peaks - finite_or_zero(tl.max(peaks)))
    total = tl.sum(weights * tl.load(statistics + 2 * place + 1, used, 0.0))
    sums = tl.sum(
        weights * tl.load(partials + place * V_DIM + feature, used & (feature < V_DIM), 0.0), 0, keep_dims=True
    )
    tl.store(out + row * V_DIM + feature, tl.where(total == 0.0, 0.0, sums / total), feature < V_DIM)


def _attention(
    draft: Draft, tiles: Tiles, most_splits: int, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, causal: bool,
    scale: float | None, window: int | None, softcap: float | None, merged: bool = False,
) -> Buffer:  # fmt: skip
    (batch, heads, queries, dim), (_, key_heads, keys, v_dim) = q.shape, v.shape
    out = draft.new((batch, queries, heads * v_dim) if merged else (batch, heads, queries, v_dim), q.dtype)
    if not out.numel() or not keys:
        return draft.call(torch.Tensor.zero_, out, shape=out.shape, dtype=out.dtype)
    tile = tile_for(draft.tuning.float32_attention if q.dtype == torch.float32 else tiles, max(dim, v_dim))
    bundle, mask_strides = heads // key_heads, None
    if mask is not None:
        mask = replace(mask, dtype=torch.uint8) if mask.dtype == torch.bool else mask
        mask_strides = moving_strides(mask.expanded((batch, heads, queries, keys)))
        if mask_strides[1]:  # a value that one head hides must not reach it by way of another
            bundle = 1
    by_query = bool(mask_strides and mask_strides[2])
    if by_query and most_splits > 1:  # its tile of the mask needs the registers
        tile = replace(tile, columns=max(16, tile.columns // 2))
    window = keys if window is None else min(window, keys)

    # The splits fill the card with one sample, so that a sample's sums do not depend on its batch.
    programs = heads // bundle * ceil_div(queries * bundle, tile.rows)
    span = min(keys, window + queries)
    filling = 2 * draft.target.processors // programs
    splits = draft.split(max(1, min(most_splits, filling, span // _LEAST_KEYS_IN_A_SPLIT)))
    rows, partials, statistics, v_block = batch * heads * queries, out, None, power_of_two(v_dim)
    if splits > 1:
        partials, statistics = draft.new((rows, splits, v_dim)), draft.new((rows, splits, 2))
    draft.launch(
        attend, batch * programs * splits, q, k, v, mask, partials, statistics, *map(moving_strides, (q, k, v)),
        mask_strides, heads // bundle, heads // key_heads // bundle, queries, keys, 0 if mask is None else keys,
        0 if causal else queries, window, splits, max(dim, 1) ** -0.5 if scale is None else scale, softcap,
        by_query, merged and queries > 1, bundle, dim, v_dim, power_of_two(dim), v_block, tile.rows, tile.columns,
        num_warps=tile.warps, num_stages=tile.stages, **draft.tuning.planning_for(max(tile.warps, _RESIDENT_WARPS)),
    )  # fmt: skip
    if splits > 1:
        draft.launch(join_splits, rows, partials, statistics, out, splits, v_dim, v_block, _MOST_SPLITS)
    return out


def tiled(draft: Draft, **arguments: Any) -> Buffer:
    tiles = draft.tuning.attention if arguments["mask"] is None else draft.tuning.masked_attention
    return _attention(draft, tiles, 1, **arguments)


def split(draft: Draft, **arguments: Any) -> Buffer:
    return _attention(draft, draft.tuning.split_attention, _MOST_SPLITS, **arguments)
