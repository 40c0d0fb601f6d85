"""oneDNN picks its code by the CPU and the environment, and not all of that code keeps the ops' tolerances."""

from collections.abc import Callable

import torch
from torch import Tensor


def why_wrong(product: Callable[[], Tensor], expected: Tensor, cause: str) -> str | None:
    """For a product with an exact answer. `cause` is the likely one, should the result differ."""
    try:
        result = product()
    except (AttributeError, RuntimeError) as error:  # these ops are private to torch, and refuse some CPUs
        return f"torch cannot run oneDNN's product here: {error}"
    return None if torch.equal(result, expected) else f"oneDNN got a known product wrong: {cause}"
