"""The outermost layer of settings: the environment's, as `configure` has amended them."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from .. import _cache
from .._errors import PluginWarning, UnknownOpError, did_you_mean
from .._ops.op import OPS, Op
from .._plugins.plugin import Plugin, lock
from .._plugins.records import CPU, REFERENCE, RESERVED, backend_of, canonical
from .._plugins.registry import plugins
from . import scope
from .environment import PREFIX, read_environment
from .policy import Layer, Policy, ops_named, policy_for

# Settings may name these on a machine that lacks them: that is portable code, not a misspelling.
FIRST_PARTY = ("cpu_ref", "cpu_simd", "cuda", "liger", "onednn", "rocm")
# Settings decide which plugins are imported, so they must know one reference without asking for `Backend.reference`.
OWN_REFERENCE = FIRST_PARTY[0]
INSTALL_HINT = "Install the reference backend, kernel-core-cpu-ref (plugins/cpu_ref in kernel-core's repository)."

_environment: Layer | None = None
_layer: Layer | None = None


def process_layer(*, amended: bool = True) -> Layer:
    """The environment is read once, at first use."""
    global _environment, _layer
    if _layer is None:
        with lock:
            if _layer is None:
                _environment = _layer = read_environment()
                _warn_of_unknown_names(_environment)
    return _layer if amended or _environment is None else _environment


def layers_in_force() -> list[Layer]:
    """Innermost first. The last is the process's, unless the scope hides that."""
    layers = scope.layers_of(scope.current.get())
    return layers if layers and layers[-1] is scope.DEFAULTS.layer else [*layers, process_layer()]


def amend(changes: dict[str, Any]) -> None:
    """Set fields of the process's layer. None, or no changes at all, restores what the environment says."""
    global _layer
    with lock:
        current = process_layer()
        fields = {name: getattr(_environment, name) if value is None else value for name, value in changes.items()}
        _layer = replace(current, **fields) if changes else _environment
        _cache.forget()


def shuts_out_plugin(policy: Policy, name: str, device_type: str | None) -> str | None:
    """Why no kernel of this plugin may run. It is known from the name alone, so the plugin need not be imported."""
    may_be_reference = name == OWN_REFERENCE or OWN_REFERENCE not in plugins()
    wanted = {
        each for each in policy.only or () if backend_of(each) == name or (each == REFERENCE and may_be_reference)
    }
    return policy.shuts_out(frozenset({name, *wanted, *[CPU] * (device_type == CPU)}))


def shut_out(name: str) -> str | None:
    """Why the process's settings let no op use this plugin."""
    layer = layers_in_force()[-1]
    reasons = [shuts_out_plugin(policy_for(op, [layer]), name, None) for op in ops_named(layer)]
    if not all(reasons) or any(CPU in names for _, names in layer.only or ()):
        return None
    setting = "disable" if "disabled" in reasons else "only"
    from_environment = getattr(layer, setting) is getattr(_environment, setting)
    return f"shut out by {PREFIX + setting.upper() if from_environment else f'configure({setting}=...)'}"


def enabled_plugins() -> list[Plugin]:
    return [plugin for name, plugin in plugins().items() if not shut_out(name)]


def is_reference(name: str) -> bool:
    """Whether the backend of this name is enabled and declares `reference=True`. Asking imports it."""
    backend = plugins()[name].backend() if name in plugins() and not shut_out(name) else None
    return backend is not None and backend.reference


def references() -> Iterator[Plugin]:
    """Ours first, and each imported only when it is reached."""
    names = sorted(plugins(), key=lambda name: name != OWN_REFERENCE)
    return (plugins()[name] for name in names if is_reference(name))


def last_resort() -> list[str]:
    """The backend that a profile records for the calls that it does not list, if there is one."""
    return [each.name for each in islice(references(), 1)]


def install_hint() -> str:
    """For a call that nothing serves: a line to add, if our reference would have and is not installed."""
    return "" if OWN_REFERENCE in plugins() else f"\n{INSTALL_HINT}"


def all_ops() -> list[Op]:
    """Every op, those that plugins define when they are imported included."""
    for plugin in enabled_plugins():
        plugin.backend()
    return list(OPS.values())


def find_op(op: object) -> Op:
    """The op with this name, or behind this callable."""
    if isinstance(op, Op):
        return op
    name = getattr(op, "op_name", op)
    if not isinstance(name, str):
        raise UnknownOpError(f"got {op!r}, expected an op's name such as 'rms_norm'")
    if name not in OPS:
        known = [each.name for each in all_ops()]
        if name not in known:
            raise UnknownOpError(f"no op is named {name!r}.{did_you_mean(name, known)} The ops: {', '.join(known)}.")
    return OPS[name]


def unknown_name(name: str) -> str | None:
    """What is wrong with a backend's name or a kernel's id in a setting."""
    backend, _, kernel = name.partition("/")
    known = {*plugins(), *FIRST_PARTY, *RESERVED}
    if backend not in known:
        installed = ", ".join(plugins()) or "none"
        return f"no backend is named '{backend}'.{did_you_mean(backend, known)} Installed: {installed}."
    plugin = plugins().get(backend)
    if kernel and plugin and not shut_out(backend) and not plugin.unavailable():
        ids = {canonical(each.kernel.id) for op in all_ops() for each in plugin.kernels(op)}
        if name not in ids and not plugin.broken:
            return f"no kernel is named '{name}'.{did_you_mean(name, ids)} Its kernels: {', '.join(sorted(ids))}."
    return None


def _warn_of_unknown_names(layer: Layer) -> None:
    """A warning, since one environment often serves machines with different plugins."""
    for setting in ("prefer", "disable", "only"):
        for op, names in getattr(layer, setting) or ():
            problems = [unknown_name(name) for name in names]
            # An outsider's op may be defined later, by the program itself.
            if op is not None and "::" not in op and op not in OPS:
                problems.append(f"no op is named '{op}'.{did_you_mean(op, OPS)}")
            for problem in filter(None, problems):
                warnings.warn(f"{PREFIX}{setting.upper()}: {problem}", PluginWarning, stacklevel=2)
