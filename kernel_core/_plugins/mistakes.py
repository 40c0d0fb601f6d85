"""Slips in a plugin's source that would otherwise pass in silence, or be hard to find."""

import pluggy

from .._errors import did_you_mean
from .._ops.op import OPS

_HOOKS = ("provides_backend", "kernel_for_op", "accepts_inputs")


def unmarked_hook(source: object, manager: pluggy.PluginManager) -> str | None:
    """pluggy ignores a function without the marker, and kernels would then run on inputs that their plugin declines."""
    for name in _HOOKS:
        if not getattr(manager.hook, name).get_hookimpls() and name in dir(source) and callable(getattr(source, name)):
            return f"{name} is not marked as a hook; decorate it with @kernel_core.hookimpl"
    return None


def misspelt_op(name: str) -> str | None:
    """A name like no op's may be one from a later kernel-core, and one with a namespace may be defined later."""
    hint = "" if name in OPS or "::" in name else did_you_mean(name, OPS)
    return f"has a kernel for '{name}', which is not an op, so it never runs.{hint}" if hint else None
