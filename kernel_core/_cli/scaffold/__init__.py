"""The project that `kernel-core new-plugin` writes."""
