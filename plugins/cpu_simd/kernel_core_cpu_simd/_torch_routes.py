"""Calls that torch serves faster than a native kernel. They are kernels of this backend, so they are no fallback."""

from math import isfinite, prod
from typing import Literal

import torch
from torch.nn import functional

import kernel_core as kc

from ._gradients.products import LINEAR_BY_TORCH

# Shorter sequences leave matrix tiles half empty.
_FEW_TOKENS = 64
# Up to this many rows the time goes to reading the weight, which the native kernel does faster.
_FEW_ROWS = 16
# With AVX2 on an AMD CPU, torch's float32 product (Intel's MKL) catches up with the native one only here.
_FEW_ROWS_ON_AMD = 256
# Adapters and most routers are no wider than this. They cost little, and what they give is rounded or ranked.
_NARROW = 128
# As torch.cpu.get_capabilities() names them.
_MATRIX_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16"),
    torch.float16: ("amx_fp16",),
}


def _torch_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return functional.linear(x, weight, bias)


def _torch_linear_is_faster(call: kc.Call) -> str | None:
    x, weight, bias = call["x"], call["weight"], call["bias"]
    features = call.device.features
    slow_library = call.device.vendor == "amd" and "avx2" in features and "avx512_f" not in features
    if slow_library and call.needs_grad:
        return "the native products for training are faster on this CPU"
    if call.needs_grad and not weight.requires_grad and x.dtype == torch.float32 and "avx2" in features:
        return "for a weight that does not learn, the native products are as fast, and skip padding without a copy"
    if prod(x.shape[:-1]) <= (most := _FEW_ROWS_ON_AMD if slow_library else _FEW_ROWS):
        return f"a native kernel is faster for up to {most} rows"
    on_matrix_units = call.needs_grad and x.dtype != torch.float32 and 0 not in weight.shape
    if min(weight.shape[-2:]) <= _NARROW and not on_matrix_units:
        return (
            f"a weight with a side of {_NARROW} or less stays native, so that a row's bits do not depend on the others"
        )
    if weight.dtype != x.dtype or (bias is not None and bias.dtype != x.dtype):
        return "torch would need a copy of the weight or the input in another dtype"
    if x.dtype == torch.float32:
        return None
    if not any(name in features for name in _MATRIX_INSTRUCTIONS[x.dtype]):
        return f"this CPU has no instructions that multiply {str(x.dtype).removeprefix('torch.')} matrices"
    if not x.is_contiguous() or (bias is not None and not bias.is_contiguous()):
        return "given strided rows, torch rounds the product to half precision before it adds the bias"
    return None


def _torch_experts(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    indices: torch.Tensor,
    weights: torch.Tensor,
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
) -> torch.Tensor:
    """The reference is torch's product for each expert."""
    return kc.ops.experts(x, gate_up, down, indices, weights, activation, backend="reference")


def _torch_experts_are_faster(call: kc.Call) -> str | None:
    x, gate_up, down = call["x"], call["gate_up"], call["down"]
    if not isinstance(gate_up, kc.TensorSpec) or not isinstance(down, kc.TensorSpec) or down.dtype != gate_up.dtype:
        return "torch would need a copy of the experts in another dtype"
    rows = kc.TensorSpec((prod(call["indices"].shape) // max(down.shape[0], 1), x.shape[1]), None, x.dtype, x.device)
    reason = _torch_linear_is_faster(kc.Call("linear", dict(x=rows, weight=down, bias=None), call.device))
    return reason and f"for each expert, {reason}"


def _torch_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, causal: bool = False, scale: float | None = None
) -> torch.Tensor:
    """It takes no mask, since torch lets a NaN through one."""
    if not isfinite(q.sum().item() + k.sum().item() + v.sum().item()):
        # Torch turns an infinite score into a row of zeros, and lets a later value's NaN reach earlier queries. This
        # window hides nothing, and only the native kernels take one.
        return kc.ops.attention(q, k, v, causal=causal, scale=scale, window=k.shape[2], backend="cpu_simd")
    grouped = q.shape[1] != k.shape[1]
    return functional.scaled_dot_product_attention(
        q, k, v, is_causal=causal, scale=scale, enable_gqa=grouped
    ).contiguous()


def _torch_attention_is_faster(call: kc.Call) -> str | None:
    q, k, v = call["q"], call["k"], call["v"]
    if min(q.shape[2], k.shape[2]) < _FEW_TOKENS or 0 in q.shape:
        return f"a native kernel is faster for fewer than {_FEW_TOKENS} queries or keys"
    if v.shape[3] != q.shape[3]:
        return "given values of another width than the keys, torch stores every score"
    if call["causal"] and q.shape[2] != k.shape[2]:
        return "torch aligns the first query with the first key, not the last with the last"
    if call["scale"] is not None and not call["scale"] > 0:
        return "torch's fused op needs a positive scale"
    return None


def _many_rows(dtype: torch.dtype) -> list[tuple[torch.Tensor, ...]]:
    x, weight = torch.randn(3, _FEW_ROWS_ON_AMD // 2, 136, dtype=dtype), torch.randn(130, 136, dtype=dtype) / 12
    bias = torch.randn(130, dtype=dtype)
    return [(x, weight), (x, weight, bias), (x, weight.T.contiguous().T, bias), (x.transpose(0, 1), weight, bias)]


def _many_rows_for_each_expert(dtype: torch.dtype) -> list[tuple[torch.Tensor, ...]]:
    x, weights = torch.randn(2 * _FEW_ROWS_ON_AMD, 136, dtype=dtype), torch.rand(2 * _FEW_ROWS_ON_AMD, 2, dtype=dtype)
    gate_up, down = torch.randn(3, 260, 136, dtype=dtype) / 12, torch.randn(3, 136, 130, dtype=dtype) / 12
    return [(x, gate_up, down, torch.randint(3, weights.shape), weights)]


TORCH_ROUTES = {
    "attention": [
        kc.Kernel(
            "attention",
            _torch_attention,
            name="torch",
            priority=100,
            dtypes=(torch.bfloat16,),
            contiguous="last",
            features=("amx_bf16",),
            accepts=_torch_attention_is_faster,
            note="torch's own attention, chosen because it uses this CPU's bfloat16 matrix units",
        )
    ],
    "experts": [
        kc.Kernel(
            "experts",
            _torch_experts,
            name="torch",
            priority=100,
            dtypes=(torch.float32, torch.bfloat16, torch.float16),
            accepts=_torch_experts_are_faster,
            note="torch's own matrix products, chosen because they are faster for many rows of each expert",
            samples=_many_rows_for_each_expert,
        )
    ],
    "linear": [
        kc.Kernel(
            "linear",
            _torch_linear,
            name="torch",
            priority=100,
            dtypes=(torch.float32, torch.bfloat16, torch.float16),
            accepts=_torch_linear_is_faster,
            gradient=LINEAR_BY_TORCH,
            note="torch's own matrix product, chosen because it is faster for many rows",
            samples=_many_rows,
        )
    ],
}
