"""Keeping tuning and the program that asks for it from touching each other."""

import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch

from .._calling import trace
from .._selection import scope
from .._torch import without_autocast
from .recording import Entry


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Python's, NumPy's and torch's, that of an accelerator included if the program has started it.

    The states are the whole process's. If another thread has run meanwhile they stay as they are, since putting them
    back would give that thread the same numbers twice.
    """
    restores: list[Callable[[], object]] = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state(legacy=False)),
        partial(torch.set_rng_state, torch.get_rng_state()),
    ]
    accelerator = torch.accelerator.current_accelerator()
    module = torch.get_device_module(accelerator) if accelerator else None
    if module and getattr(module, "is_initialized", module.is_available)():
        restores += [partial(module.set_rng_state, module.get_rng_state(n), n) for n in range(module.device_count())]
    others = [each for each in threading.enumerate() if each is not threading.current_thread()]
    before = list(map(_processor_time, others))
    try:
        yield
    finally:
        if all(then is not None and then == _processor_time(each) for each, then in zip(others, before, strict=True)):
            for restore in restores:
                restore()


def _processor_time(thread: threading.Thread) -> int | None:
    """None if it cannot be known, and -1 for a thread that has ended."""
    if sys.platform != "linux" or thread.native_id is None:
        return None
    try:  # the clock that `pthread_getcpuclockid` names; that function may crash for a thread that has ended
        return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    except OSError:
        return -1


@contextmanager
def as_recorded(entry: Entry) -> Iterator[None]:
    """The scope and grad mode of the entry's calls, out of sight of any trace. Their casts are already made."""
    with ExitStack() as stack:
        stack.callback(scope.current.reset, scope.current.set(entry.scope))
        stack.callback(trace.active.reset, trace.active.set(()))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(entry.call.needs_grad))
        stack.enter_context(without_autocast())
        stack.enter_context(random_state_kept())
        yield
