"""Whether a kernel is right, and how fast: one comparator, oracle, trial, timer and contest, and `tuning/`."""
