"""Holding kernels to their ops' contracts."""

from ._oracle import assert_matches, samples

__all__ = ["assert_matches", "samples"]
