"""A kernel dispatcher for PyTorch: each op runs the best installed kernel, and can say why."""

import gc as _gc
import importlib as _importlib
import typing as _typing

# These imports make no garbage, yet they would set off a pass over all of torch's objects, which takes twice as long.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    from . import _torch, ops  # noqa: F401 - `_torch` first: it refuses a torch on which the others might fail
    from ._calling.define import define_op
    from ._calling.signature import signature_of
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
    from ._frozen import FrozenWeight, freeze
    from ._ops.op import Op
    from ._plugins.call import Call
    from ._plugins.hooks import hookimpl
    from ._plugins.records import PLUGIN_API_VERSION, Backend, Gradient, Kernel
    from ._plugins.registry import register, unregister
    from ._quantized import QuantizedWeight, quantize
    from ._specs import Device, QuantizedSpec, TensorSpec
    from ._version import __version__ as __version__
finally:
    if _was_collecting:
        _gc.enable()

__all__ = [
    "PLUGIN_API_VERSION", "ArgumentError", "Backend", "BackendError", "BackendInfo", "Call", "Candidate", "Device",
    "Explanation", "FallbackWarning", "FrozenWeight", "Gradient", "Kernel", "KernelCoreError", "KernelUnavailable",
    "Module", "NoKernelError", "Op", "PluginWarning", "ProfileWarning", "QuantizedSpec", "QuantizedWeight",
    "TensorSpec", "Trace", "TraceRecord", "UnknownOpError", "backends", "configure", "define_op", "explain", "freeze",
    "get_kernel", "has_kernel", "hookimpl", "kernelize", "ops", "quantize", "register", "report", "restore",
    "signature_of", "trace", "tune", "unregister", "use",
]  # fmt: skip

# What a first call can do without is imported on first use.
if _typing.TYPE_CHECKING:
    from ._calling.methods import Module
    from ._calling.queries import BackendInfo, backends, explain, get_kernel, has_kernel
    from ._calling.trace import Trace, TraceRecord, trace
    from ._measure.tuning.tune import tune
    from ._models import kernelize, report, restore
    from ._selection.explanation import Candidate, Explanation
    from ._selection.settings import configure, use
else:
    _LATE = {
        "_calling.methods": "Module",
        "_calling.queries": "BackendInfo backends explain get_kernel has_kernel",
        "_calling.trace": "Trace TraceRecord trace",
        "_measure.tuning.tune": "tune",
        "_models": "kernelize report restore",
        "_selection.explanation": "Candidate Explanation",
        "_selection.settings": "configure use",
    }

    def __getattr__(name):
        for module, names in _LATE.items():
            if name in names.split():
                return globals().setdefault(name, getattr(_importlib.import_module(f".{module}", __name__), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
