"""The calls for which oneDNN is faster than what would run without it. `python -m benchmarks.onednn` times both."""

from math import inf, prod

import torch

import kernel_core as kc

# The fewest and the most rows, by the input's dtype.
ROWS = {
    # Measured with AVX2. cpu_simd streams the weight faster for fewer rows, and for more a repacking costs it little.
    torch.float32: (17, 24),
    # Not measured. From 17 rows on cpu_simd calls torch, which runs the same library and packs on every call.
    torch.bfloat16: (17, 256),
    # Not measured. cpu_simd uses VNNI too, so only products that dwarf oneDNN's cost for each call are taken.
    torch.int8: (128, inf),
}
# A smaller weight stays in cache, where packing saves less than a call of oneDNN costs. No thinner one was measured.
LEAST_ELEMENTS, LEAST_SIDE = 1 << 21, 512


def why_not_faster(call: kc.Call) -> str | None:
    x, weight = (call["x"], call["weight"]) if call.op == "linear" else (call["a"], call["b"])
    if weight.numel() < LEAST_ELEMENTS or min(weight.shape) < LEAST_SIDE:
        return f"it takes weights of at least {LEAST_ELEMENTS:,} elements and {LEAST_SIDE} a side, where it is faster"
    fewest, most = ROWS[x.dtype]
    if not fewest <= prod(x.shape[:-1]) <= most:
        return f"it takes {fewest} {'or more' if most == inf else f'to {most}'} rows, where it is faster"
    return None
