"""Matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._dtypes import cast, fused_dtype, result, wide_dtype


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype = fused_dtype(x, weight, bias)
    # Given strided rows, torch rounds the product to half precision before it adds the bias.
    return result(F.linear(x.to(dtype).contiguous(), weight.to(dtype), cast(bias, dtype)), x)


def quantized_matmul(
    a: Tensor,
    b: Tensor,
    *,
    a_scale: Tensor | None = None,
    a_zero: Tensor | None = None,
    b_scale: Tensor | None = None,
    b_zero: Tensor | None = None,
) -> Tensor:
    # Sums of int8 products outgrow float32's 24 bits at K = 1,024. Apple's GPUs have no float64.
    exact = a.dtype == torch.int8 and a.device.type != "mps"
    dtype = torch.float64 if exact else wide_dtype(a, a_scale, a_zero, b_scale, b_zero)
    product = _dequantize(a, a_scale, a_zero, dtype) @ _dequantize(b, b_scale, b_zero, dtype)
    return product.float().contiguous()


def _dequantize(matrix: Tensor, scale: Tensor | None, zero: Tensor | None, dtype: torch.dtype) -> Tensor:
    matrix = matrix.to(dtype)
    if zero is not None:
        matrix = matrix - zero.to(dtype)
    return matrix if scale is None else matrix * scale.to(dtype)
