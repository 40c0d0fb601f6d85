"""The maker of an op's sample inputs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

# Below, at and above the widths of vector registers and of the tiles built from them.
EDGES = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 257)


class Inputs:
    """Makes seeded CPU tensors for one sample, in one floating dtype, leaving torch's random state alone."""

    def __init__(self, dtype: torch.dtype, seed: int = 0) -> None:
        self.dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(
        self, *shape: int, scale: float = 1.0, mean: float = 0.0, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Normally distributed values."""
        wide = torch.float64 if self.dtype == torch.float64 else torch.float32
        values = torch.randn(shape, generator=self._generator, dtype=wide, device="cpu")
        return (values * scale + mean).to(dtype or self.dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """Uniform values from `low` up to, and not including, `high`."""
        return torch.randint(low, high, shape, generator=self._generator, dtype=dtype, device="cpu")

    def int8(self, *shape: int) -> torch.Tensor:
        return self.integers(-128, 128, *shape, dtype=torch.int8)

    def mask(self, *shape: int) -> torch.Tensor:
        """Three quarters True."""
        return self.integers(0, 4, *shape) > 0

    def values(self, *values: float) -> torch.Tensor:
        return torch.tensor(values, dtype=self.dtype, device="cpu")

    @property
    def other(self) -> torch.dtype:
        """Another floating dtype, for weights and tables."""
        return torch.bfloat16 if self.dtype == torch.float32 else torch.float32


def having(tensor: torch.Tensor, value: float, *places: Any) -> torch.Tensor:
    """The tensor, with `value` written at each of the indices."""
    for place in places:
        tensor[place] = value
    return tensor


def sized(label: str, build: Callable[[Inputs, int], dict[str, Any]], sizes: tuple[int, ...] = EDGES) -> "Samples":
    """One sample for each size."""

    def at(size: int) -> Callable[[Inputs], dict[str, Any]]:
        return lambda t: build(t, size)

    return {f"{label} {size}": at(size) for size in sizes}


Samples = Mapping[str, Callable[[Inputs], dict[str, Any]]]
