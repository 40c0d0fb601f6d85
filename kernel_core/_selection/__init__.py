"""The choice of a kernel: the settings in force, the ranking they give, and each kernel's limits."""
