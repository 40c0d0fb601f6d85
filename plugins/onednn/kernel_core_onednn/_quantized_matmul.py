"""`quantized_matmul` of two int8 matrices. It has no parameters for zero points, and so declines calls with them."""

import os
from functools import cache

import torch
from torch import Tensor

import kernel_core as kc

from ._known_answer import why_wrong

_MOST_TERMS = 1 << 16  # of up to 255 * 128 each, in an int32 sum
_SCALES = (torch.float32, torch.bfloat16, torch.float16)


def pack(b: Tensor) -> Tensor:
    if reason := _fault():
        raise kc.KernelUnavailable(reason)
    return _reordered(b)


def _reordered(b: Tensor) -> Tensor:
    packed: Tensor = torch.ops.onednn.qlinear_prepack(b.T.contiguous(), None)
    return packed


def quantized_matmul(a: Tensor, b: Tensor, *, a_scale: Tensor | None = None, b_scale: Tensor | None = None) -> Tensor:
    """`b` is what `pack` returned."""
    unsigned = a.view(torch.uint8) ^ 128  # a + 128: VNNI multiplies unsigned bytes by signed ones
    scales = a.new_ones(1, dtype=torch.float32) if b_scale is None else b_scale.float().flatten().contiguous()
    zeros = a.new_zeros(1, dtype=torch.int64)
    result: Tensor = torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, 128, b, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return result if a_scale is None else result.mul_(a_scale)  # torch takes only one scale for all of a


@cache
def _fault() -> str | None:
    """The largest products saturate a 16-bit sum, and the smallest are lost if the 128 is taken off in float32."""
    if os.environ.get("ONEDNN_CACHE_CONTEXT_UNSAFE") == "1":
        return "with ONEDNN_CACHE_CONTEXT_UNSAFE=1, torch would reuse the sizes and scales of a weight's first call"
    values = torch.tensor([-128, 127, 0, 1], dtype=torch.int8, device="cpu")
    a, b = values.repeat(32)[:, None].repeat(1, 1025), values.repeat(1025, 16)
    expected = (a.double() @ b.double()).float()
    cause = "it saturates without VNNI, which ONEDNN_MAX_CPU_ISA may have ruled out"
    return why_wrong(lambda: quantized_matmul(a, _reordered(b)), expected, cause)


def _accepts(call: kc.Call) -> str | None:
    terms, columns = call["b"].shape
    if not columns or not 0 < terms <= _MOST_TERMS:
        return f"b is empty, or has more than the {_MOST_TERMS:,} rows whose sum fits 32 bits"
    for name, axis in (("a_scale", -1), ("b_scale", -2)):
        if call[name] is not None and (1, 1, *call[name].shape)[axis] != 1:
            return f"{name} varies along K, and the kernel takes one for each row of a or column of b"
    return None


def _samples(dtype: torch.dtype) -> list[dict[str, Tensor]]:
    """None of the op's own is within the limits on speed."""
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((130, 2050), (2050, 1030)))
    return [dict(a=a, b=b), dict(a=a, b=b, a_scale=torch.rand(130, 1).to(dtype), b_scale=torch.rand(1030).to(dtype))]


KERNELS = [
    kc.Kernel(
        "quantized_matmul",
        quantized_matmul,
        name=feature,
        prepare={"b": pack},
        dtypes={"a": [torch.int8], "a_scale": _SCALES, "b_scale": _SCALES},
        features=[feature],
        accepts=_accepts,
        samples=_samples,
    )
    for feature in ("avx512_vnni", "avx_vnni")  # either will do; every CPU with AMX has the first
]
