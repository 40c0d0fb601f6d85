"""What the `cuda` and `rocm` backends share. These names serve those two, which pin this package's version."""

from ._declarations import declare_kernels
from ._target import Target, Tile, Tuning

__all__ = ["Target", "Tile", "Tuning", "declare_kernels"]
