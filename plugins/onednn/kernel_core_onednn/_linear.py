"""`linear` in float32 and bfloat16."""

from functools import cache

import torch
from torch import Tensor

import kernel_core as kc

from ._known_answer import why_wrong

# oneDNN lays a weight out for a number of rows. This layout serves any; that for one row is not packed at all.
_TYPICAL_ROWS = 64


def pack(weight: Tensor) -> Tensor:
    if reason := _fault(weight.dtype):
        raise kc.KernelUnavailable(reason)
    return _reordered(weight)


def _reordered(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return packed


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` is what `pack` returned."""
    bias = None if bias is None else bias.contiguous()  # torch does this for x alone
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


@cache
def _fault(dtype: torch.dtype) -> str | None:
    """Whole numbers, whose sums float32 holds exactly. Rounding an input, a partial sum or the product shows."""
    x = (torch.arange(20 * 520, device="cpu").reshape(20, 520) * 37 % 4099).to(dtype)
    weight = (torch.arange(70 * 520, device="cpu").reshape(70, 520) % 11 - 4).to(dtype)
    bias = (torch.arange(70, device="cpu") * -14_999).to(dtype)
    expected = (x.double() @ weight.double().T + bias.double()).to(dtype)
    cause = "ONEDNN_DEFAULT_FPMATH_MODE or torch's float32 matmul precision may have lowered its precision"
    return why_wrong(lambda: linear(x, _reordered(weight), bias), expected, cause)


def _accepts(call: kc.Call) -> str | None:
    return "the weight is empty" if 0 in call["weight"].shape else None


def _samples(dtype: torch.dtype) -> list[tuple[Tensor, ...]]:
    """None of the op's own is within the limits on speed."""
    outputs = 4100 if dtype == torch.float32 else 1030
    x, weight = torch.randn(2, 9, 2050, dtype=dtype), torch.randn(outputs, 2050, dtype=dtype) / 45
    return [(x, weight, torch.randn(outputs, dtype=dtype))]


KERNELS = [
    kc.Kernel(
        "linear",
        linear,
        name=name,
        prepare={"weight": pack},
        dtypes=[dtype],
        features=[feature],
        accepts=_accepts,
        samples=_samples,
    )
    # Every CPU with AMX has AVX512-BF16 too, and oneDNN takes the better of the two.
    for name, dtype, feature in (("float32", torch.float32, "avx2"), ("bfloat16", torch.bfloat16, "avx512_bf16"))
]
