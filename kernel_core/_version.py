"""The version, below every layer: profiles record it, and the build reads it from here."""

__version__ = "0.1.0"
