"""The ops' definitions, reached past the dispatcher so that no scope hides them and no trace records them."""

from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any


@cache
def definition(op: str) -> Callable[..., Any]:
    import kernel_core_cpu_ref

    (kernel,) = kernel_core_cpu_ref.kernel_for_op(SimpleNamespace(name=op))
    return kernel.fn
