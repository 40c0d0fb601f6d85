"""Profiles: calls in ranges, the file, what it says of a call, and recording one. Kernels are ids here."""
