"""`cross_entropy`. Liger writes the gradient over the logits as it computes the loss.

So the forward pass asks for the loss alone, and the backward pass runs Liger again on a copy, which becomes the
gradient. Both reduce here: Liger's mean is 0 when every row is ignored, and in float16 its division underflows.
"""

from collections.abc import Set

import torch
import torch.nn.functional as F
from torch import Tensor

from ._library import Tensors, kernel, size_limit


def _losses(logits: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the rows to do again: Liger also gives NaN if a row's first 32,768 logits are all -inf."""
    from liger_kernel.ops.cross_entropy import cross_entropy_forward

    options = dict(lse_square_scale=0.0, label_smoothing=0.0, reduction="none", softcap=None, return_z_loss=False)
    losses, *_ = cross_entropy_forward(logits, target, None, ignore_index, **options, loss_dtype=torch.float32)
    return losses, losses.isnan().nonzero()[:, 0]


def forward(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> tuple[Tensor, Tensors]:
    target = target.long()  # in uint8, class 156 would equal -100
    losses, again = _losses(logits.detach(), target, ignore_index)  # `requires_grad` is what makes Liger overwrite
    if len(again):
        losses[again] = F.cross_entropy(logits[again].float(), target[again], reduction="none")
    if reduction != "none":
        losses = losses.sum() / (target != ignore_index).sum() if reduction == "mean" else losses.sum()
    return losses, (logits, target)


def backward(grads: Tensors, saved: Tensors, needs: Set[str], ignore_index: int, reduction: str) -> dict[str, Tensor]:
    logits, target = saved
    gradient = logits.clone(memory_format=torch.contiguous_format)
    _, again = _losses(gradient.detach().requires_grad_(), target, ignore_index)
    if len(again):
        shares = logits[again].float().softmax(-1)
        gradient[again] = (shares - F.one_hot(target[again], logits.shape[1])).to(logits.dtype)
    counted = target != ignore_index
    scale = grads[0] / counted.sum() if reduction == "mean" else grads[0]
    return dict(logits=gradient.mul_(torch.where(counted, scale, 0.0)[:, None]))


# This kernel loops over a row, with a 32-bit index.
KERNELS = [kernel("cross_entropy", forward, backward, accepts=lambda call: size_limit(call["logits"], widest=2**30))]
