"""LoRA's gradient. Its scale is applied to the narrow rows between the two products, in both passes."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

import kernel_core as kc

from . import products
from .natives import Natives, Passes


def _low_rank_add(natives: Natives) -> kc.Gradient:
    linear = products.GRADIENTS["linear"](natives)

    def forward(
        x: Tensor, down_weight: Tensor, up_weight: Tensor, residual: Tensor, scale: float = 1.0
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        narrow = linear.forward(x, down_weight)[0].mul_(scale)
        return linear.forward(narrow, up_weight)[0].add_(residual), (x, down_weight, narrow, up_weight)

    def backward(
        grads: Sequence[Tensor], saved: Sequence[Any], needs: Collection[str], scale: float = 1.0
    ) -> dict[str, Tensor]:
        x, down_weight, narrow, up_weight = saved
        below = {name for name, own in (("x", "x"), ("weight", "down_weight")) if own in needs}
        above = {name for name, wanted in (("x", below), ("weight", "up_weight" in needs)) if wanted}
        up = linear.backward(grads, (narrow, up_weight), above) if above else {}
        down = linear.backward((up["x"].mul_(scale),), (x, down_weight), below) if below else {}
        found = dict(x=down.get("x"), down_weight=down.get("weight"), up_weight=up.get("weight"), residual=grads[0])
        return {name: found[name] for name in needs}

    return kc.Gradient(forward, backward)


GRADIENTS: dict[str, Passes] = {"low_rank_add": _low_rank_add}
