"""Holding kernels to their ops' contracts."""

from ._check import assert_conforms, check
from ._oracle import assert_matches, samples
from ._report import Report

__all__ = ["Report", "assert_conforms", "assert_matches", "check", "samples"]
