"""One file for each op: its Triton kernels, and the launchers that call them. Only these files import Triton.

A launcher drafts a call's plan (`_draft.py`). A launcher `f` with a backward pass has two more beside it, which make
its `kc.Gradient`: `f_saving`, and `f_gradients`, whose result is that of a call which gives the gradients by name.

Rules that every kernel keeps, since no interpreter shows their breach:

- An index is widened to 64 bits before it meets a stride.
- Triton turns an integer argument that equals 1 into a constant, so no kernel calls a tensor's method on one.
- Counts that change from call to call (rows, keys) are listed in `do_not_specialize`.
- No program reads what another writes in the same launch, and none uses atomics, so results are repeatable.
- The hardware's `max` drops NaN. A NaN must reach the result through a sum.
"""

from collections.abc import Collection
from typing import Any

Saved = tuple[Any, ...]  # buffers, and None in the place of those that a call lacks
Needs = Collection[str]
