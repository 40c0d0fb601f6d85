"""Attention's gradient. It scores the keys again, so nothing but the inputs is saved."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

import kernel_core as kc

from .natives import Natives, Passes, named

_INPUTS = ("q", "k", "v", "mask")


def _attention(natives: Natives) -> kc.Gradient:
    attend, attend_backward = natives["attention"], natives["attention_backward"]

    def forward(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        *,
        causal: bool = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        return attend(q, k, v, mask, causal=causal, scale=scale, window=window, softcap=softcap), (q, k, v, mask)

    def backward(
        grads: Sequence[Tensor],
        saved: Sequence[Any],
        needs: Collection[str],
        *,
        causal: bool = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> dict[str, Tensor]:
        wanted = {name: given.dtype for name, given in zip(_INPUTS, saved, strict=True) if name in needs}
        flags = {f"for_{name}": name in wanted for name in _INPUTS}
        found = attend_backward(grads[0], *saved, causal=causal, scale=scale, window=window, softcap=softcap, **flags)
        return {name: each.to(wanted[name]) for name, each in named(found, _INPUTS, needs).items()}

    return kc.Gradient(forward, backward)


GRADIENTS: dict[str, Passes] = {"attention": _attention}
