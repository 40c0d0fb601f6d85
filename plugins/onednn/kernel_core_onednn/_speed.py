"""The calls for which oneDNN is faster than what would run without it. `python -m benchmarks.onednn` times both."""

from math import inf, prod
from typing import NamedTuple

import torch

import kernel_core as kc


class Limits(NamedTuple):
    fewest_rows: int
    most_rows: float
    elements: int  # of the smallest weight: one that stays in cache gains little from being packed


# By the input's dtype.
LIMITS = {
    # Measured with AVX2. cpu_simd is faster for fewer rows, and has caught up by 24 or 32.
    torch.float32: Limits(17, 20, 1 << 23),
    # Not measured. From 17 rows on cpu_simd calls torch, which runs the same library and packs on every call.
    torch.bfloat16: Limits(17, 256, 1 << 21),
    # Measured on Ice Lake. cpu_simd uses VNNI too, so only products that dwarf oneDNN's cost for each call are taken.
    torch.int8: Limits(128, inf, 1 << 21),
}
_SHORTEST_SIDE = 512  # no thinner weight was measured


def why_not_faster(call: kc.Call) -> str | None:
    x, weight = (call["x"], call["weight"]) if call.op == "linear" else (call["a"], call["b"])
    fewest, most, elements = LIMITS[x.dtype]
    if weight.numel() < elements or min(weight.shape) < _SHORTEST_SIDE:
        return f"it takes weights of at least {elements:,} elements and {_SHORTEST_SIDE} a side, where it is faster"
    if not fewest <= prod(x.shape[:-1]) <= most:
        return f"it takes {fewest} {'or more' if most == inf else f'to {most}'} rows, where it is faster"
    return None
