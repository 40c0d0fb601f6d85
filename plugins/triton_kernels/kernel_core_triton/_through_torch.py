"""Where the vendor's library is the better kernel, reached through torch. These need no Triton."""

import torch
import torch.nn.functional as F
from torch import Tensor

import kernel_core as kc

from ._reference import definition


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, scale: float | None = None) -> Tensor:
    group = q.shape[1] // k.shape[1]
    # Only the flash kernel takes grouped heads. Where it is missing, torch would store every score.
    if group > 1 and not (q.is_cuda and _flash_takes(q, k, v, causal and q.shape[2] > 1)):
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    out = F.scaled_dot_product_attention(
        q, k, v, is_causal=causal and q.shape[2] > 1, scale=scale, enable_gqa=group > 1
    )
    # Torch keeps the result for its backward pass, and the caller may write to it.
    return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()


def _flash_takes(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    return torch.backends.cuda.can_use_flash_attention(torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, True))


def _is_plain(call: kc.Call) -> str | None:
    q, k, v = specs = [call[name] for name in "qkv"]
    if any(0 in each.shape for each in specs):
        return "a tensor is empty"
    if call["causal"] and q.shape[2] not in (1, k.shape[2]):
        return "torch aligns the first query with the first key, and their numbers differ"
    if call["scale"] is not None and not call["scale"] > 0:
        return "scale is not positive"
    if q.shape[3] != v.shape[3] or q.shape[3] % 8 or q.shape[3] > 256:
        return "torch's fused kernels need one head size, a multiple of 8 up to 256"
    if any(stride % 8 for each in specs for stride in each.strides[:3]):
        return "torch's fused kernels need strides that are multiples of 8"
    if max(q.shape[:2]) > 65_535:
        return "torch's fused kernels take at most 65,535 samples or heads"
    return None


def declare_torch_routes(op: str, blas: str) -> list[kc.Kernel]:
    if op == "linear":  # the definition is torch's own product, so there is nothing to add but the name
        return [kc.Kernel(op, definition(op), name=blas, differentiable=True, note="through torch")]
    if op == "attention":
        return [
            kc.Kernel(
                op,
                _plain_attention,
                name="sdpa",
                priority=1,
                dtypes=(torch.float16, torch.bfloat16, torch.float32),
                contiguous="last",
                alignment=16,
                differentiable=True,
                accepts=_is_plain,
                note="torch's fused attention",
            )
        ]
    return []
