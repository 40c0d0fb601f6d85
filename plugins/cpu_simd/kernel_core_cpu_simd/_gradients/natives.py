"""What a gradient is made of."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

import kernel_core as kc

# One variant's functions, by the name in KC_KERNEL: an op's, or one such as "rms_norm_backward".
Natives = Mapping[str, Callable[..., Any]]
Passes = Callable[[Natives], kc.Gradient]


def named(found: Any, names: Iterable[str], needs: Collection[str]) -> dict[str, Tensor]:
    """A backward kernel gives the gradients that are needed in the order of `names`, and a single one bare."""
    wanted = [name for name in names if name in needs]
    return dict(zip(wanted, [found] if len(wanted) == 1 else found, strict=True))
