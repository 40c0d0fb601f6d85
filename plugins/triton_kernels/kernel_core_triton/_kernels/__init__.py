"""One file for each op: its Triton kernels, and the launchers that call them. Only these files import Triton.

Rules that every kernel keeps, since no interpreter shows their breach:

- An index is widened to 64 bits before it meets a stride.
- Triton turns an integer argument that equals 1 into a constant, so no kernel calls a tensor's method on one.
- Counts that change from call to call (rows, keys) are listed in `do_not_specialize`.
- No program reads what another writes in the same launch, and none uses atomics, so results are repeatable.
- The hardware's `max` drops NaN. A NaN must reach the result through a sum.
"""
