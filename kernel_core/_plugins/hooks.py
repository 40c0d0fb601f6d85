"""The three hooks that a plugin may implement."""

from collections.abc import Iterable

import pluggy

from .._ops.op import Op
from .call import Call
from .records import Answer, Backend, Kernel

PROJECT = "kernel_core"
hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@_hookspec(firstresult=True)
def provides_backend() -> Backend | None:
    """The plugin's backend. Asked once; it must be cheap and touch no driver."""


@_hookspec
def kernel_for_op(op: Op) -> Iterable[Kernel] | Kernel | None:
    """The plugin's kernels for `op.name`. Asked on the op's first use on the backend's device: import heavily here."""


@_hookspec(firstresult=True)
def accepts_inputs(kernel: Kernel, call: Call) -> Answer:
    """True or None accepts; False, or a reason, declines. Asked about the plugin's own kernels, within their limits."""
