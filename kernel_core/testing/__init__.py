"""Holding kernels to their ops' contracts."""

from ._check import assert_conforms, check
from ._matching import assert_matches, assert_near, samples
from ._report import Report

__all__ = ["Report", "assert_conforms", "assert_matches", "assert_near", "check", "samples"]
