"""What a gradient is made of."""

from collections.abc import Callable, Mapping
from typing import Any

import kernel_core as kc

# One variant's functions, by the name in KC_KERNEL: an op's, or one such as "rms_norm_backward".
Natives = Mapping[str, Callable[..., Any]]
Passes = Callable[[Natives], kc.Gradient]
