"""Benchmarks of whole `kc.ops` calls. Run `python -m benchmarks.ops` or `python -m benchmarks.overhead`."""
