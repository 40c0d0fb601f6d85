"""A kernel dispatcher for PyTorch: each op runs the best installed kernel, and can say why."""

import typing as _typing

from . import ops
from . import stored as stored
from ._calling.define import define_op
from ._calling.methods import Module
from ._calling.queries import BackendInfo, backends, explain, get_kernel, has_kernel
from ._calling.trace import Trace, TraceRecord, trace
from ._contracts.op import Op
from ._errors import (
    ArgumentError,
    BackendError,
    FallbackWarning,
    KernelCoreError,
    KernelUnavailable,
    NoKernelError,
    PluginWarning,
    ProfileWarning,
    UnknownOpError,
)
from ._plugins.call import Call
from ._plugins.hooks import hookimpl
from ._plugins.records import PLUGIN_API_VERSION, Backend, Kernel
from ._plugins.registry import register, unregister
from ._profiles import tune
from ._quantized import QuantizedWeight, quantize
from ._selection.explanation import Candidate, Explanation
from ._selection.settings import configure, use
from ._specs import Device, QuantizedSpec, TensorSpec
from ._version import __version__ as __version__

__all__ = [
    "PLUGIN_API_VERSION", "ArgumentError", "Backend", "BackendError", "BackendInfo", "Call", "Candidate", "Device",
    "Explanation", "FallbackWarning", "Kernel", "KernelCoreError", "KernelUnavailable", "Module", "NoKernelError", "Op",
    "PluginWarning", "ProfileWarning", "QuantizedSpec", "QuantizedWeight", "TensorSpec", "Trace", "TraceRecord",
    "UnknownOpError", "backends", "configure", "define_op", "explain", "get_kernel", "has_kernel", "hookimpl",
    "kernelize", "ops", "quantize", "register", "report", "restore", "trace", "tune", "unregister", "use",
]  # fmt: skip

for _name in __all__:  # pickles hold these names, so they must outlive any move of a file
    if isinstance(globals().get(_name), type):
        globals()[_name].__module__ = __name__

if _typing.TYPE_CHECKING:
    from ._models import kernelize, report, restore
else:

    def __getattr__(name):
        """The functions for models load on first use, which keeps the import quick."""
        if name not in ("kernelize", "report", "restore"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _models

        return getattr(_models, name)

    def __dir__():
        return sorted({*globals(), *__all__})
