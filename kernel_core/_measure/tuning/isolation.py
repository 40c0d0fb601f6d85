"""Keeping tuning and the program that asks for it from touching each other."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from ..._calling.watching import hidden, traces
from ..._selection import scope
from ..._torch import plain_modes
from .workload import Calls


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Python's, NumPy's and torch's, that of an accelerator included if the program has started it.

    The states are the whole process's. They are left alone if it has another thread, whose numbers would repeat.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        accelerator = torch.accelerator.current_accelerator()
        module = torch.get_device_module(accelerator) if accelerator else None
        if module and getattr(module, "is_initialized", module.is_available)():
            for index in range(module.device_count()):
                stack.callback(module.set_rng_state, module.get_rng_state(index), index)
        alone = threading.active_count() == 1
        try:
            yield
        finally:
            if not alone or threading.active_count() > 1:
                stack.pop_all()


@contextmanager
def as_recorded(entry: Calls) -> Iterator[None]:
    """The scope and grad mode of the entry's calls, out of sight of any trace. Their casts are already made."""
    with ExitStack() as stack:
        stack.callback(scope.current.reset, scope.current.set(entry.scope))
        stack.callback(traces.reset, traces.set(()))
        stack.callback(hidden.reset, hidden.set(True))
        stack.enter_context(plain_modes(gradients=entry.call.needs_grad))
        stack.enter_context(random_state_kept())
        yield
