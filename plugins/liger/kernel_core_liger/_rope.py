"""`rope`, as Liger's strided RoPE. Its usual one overwrites its inputs, and computes in the dtype of the tables."""

from collections.abc import Set

from torch import Tensor

import kernel_core as kc

from ._library import WIDEST, Tensors, kernel, size_limit


def forward(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensors]:
    """It leaves out `interleaved`, so the core declines the calls that set it."""
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    batch, heads, positions, width = (1, 1, 1, *x.shape)[-4:]
    # Liger has one row of angles for each position, so the batch becomes one long sequence.
    q = x.expand(batch, heads, positions, width).transpose(1, 2).contiguous().view(1, -1, heads, width)
    tables = [each.expand(batch, 1, positions, -1).flatten(0, 2) for each in (cos, sin)]
    out, _ = LigerStridedRopeFunction.apply(q, q[:, :, :1], *tables, None, 1)  # it insists on keys: give it one head
    return out.view(batch, positions, heads, width).transpose(1, 2).contiguous().view(x.shape), (cos, sin)


def backward(grads: Tensors, saved: Tensors, needs: Set[str]) -> dict[str, Tensor]:
    cos, sin = saved
    return dict(x=forward(grads[0], cos, -sin)[0])


def _limit(call: kc.Call) -> str | None:
    x, cos, sin = call["x"], call["cos"], call["sin"]
    if call.needs_grad and (cos.requires_grad or sin.requires_grad):
        return "Liger has no gradient for cos and sin"
    if x.ndim > 4 or (cos.ndim > 2 and cos.shape[-3] > 1):
        return "Liger needs x as [batch, heads, positions, features], with the same angles for all heads"
    if x.ndim > 2 and x.shape[-3] * x.shape[-1] > WIDEST:
        return f"a position's heads have more than {WIDEST:,} features"
    return size_limit(x) or size_limit(cos)


KERNELS = [kernel("rope", forward, backward, accepts=_limit)]
