"""Asking what is installed and what would run, without running anything."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from .._errors import BackendError, NoKernelError
from .._ops.op import Op
from .._plugins.records import PARTS, backend_of
from .._plugins.registry import plugins
from .._selection.choice import select
from .._selection.devices import assumed_device
from .._selection.explanation import Explanation, explanation_of
from .._selection.named import Backends, backend_names, check_backends
from .._selection.process import all_ops, find_op, install_hint, shut_out
from .._selection.ranking import ranking
from .._selection.recomputation import rejoining
from .._specs import Device
from ..stored import public
from .arrays import Converted
from .dispatch import entry_point
from .placement import checked_device_type, current_device
from .request import check_call

OpName = str | Callable[..., Any]


@public
@dataclass(frozen=True)
class BackendInfo:
    """One installed backend. `reason` is why it is not available; `device_type` is None if it was never loaded."""

    name: str
    device_type: str | None
    available: bool
    reason: str | None
    version: str | None
    ops: tuple[str, ...]


def backends() -> list[BackendInfo]:
    """Every installed or registered backend, by name. Asking may touch a GPU's driver."""
    ops, found = all_ops(), []
    for name, plugin in sorted(plugins().items()):
        reason = shut_out(name)
        backend = None if reason else plugin.backend()
        served = [] if reason or plugin.unavailable() else [op.name for op in ops if plugin.kernels(op)]
        reason = reason or plugin.unavailable()  # listing its kernels may have broken it
        device_type = backend.device_type if backend else None
        ops_served = () if reason else tuple(sorted(served))
        found.append(BackendInfo(plugin.name, device_type, not reason, reason, plugin.version, ops_served))
    return found


@rejoining
def explain(
    op: OpName,
    /,
    *args: Any,
    backend: Backends = None,
    device_type: str | None = None,
    assume: str | Device | None = None,
    **kwargs: Any,
) -> Explanation:
    """Which kernel this call would run, and why each other would not. Takes tensors, arrays or specs.

    `assume` answers for hardware that is not here: "cuda:sm_90", "rocm:gfx942", or a `Device`.
    """
    found = find_op(op)
    arguments = Converted(found, found.bind(args, kwargs)).arguments
    assumed = None if assume is None else assumed_device(assume)
    checked = check_call(found, arguments, backend, device_type, specs_allowed=True, assumed=assumed)
    return explanation_of(select(checked.request, ask_all=True))


def get_kernel(op: OpName, backend: Backends = None, *, device_type: str | None = None) -> Callable[..., Any]:
    """The op as a callable that keeps to `backend`, which is checked now. Each call still picks among its kernels."""
    found = find_op(op)
    reasons = _why_no_kernel(found, backend, device_type)
    if reasons is not None and not found.parts:  # whether its parts can run depends on the inputs
        raise NoKernelError("\n".join([f"no kernel can run {found.name}", *reasons]) + install_hint())
    options = {"backend": backend_names(backend, found.name), "device_type": device_type}
    options = {name: value for name, value in options.items() if value is not None}
    return partial(entry_point(found), **options) if options else entry_point(found)


def has_kernel(op: OpName, backend: Backends = None, *, device_type: str | None = None) -> bool:
    """Whether some inputs could run on `backend` here. False, not an error, for one that is absent or unavailable."""
    try:
        return _why_no_kernel(find_op(op), backend, device_type) is None
    except BackendError:
        return False


@rejoining
def _why_no_kernel(op: Op, backend: Backends, device_type: str | None) -> list[str] | None:
    names = backend_names(backend, op.name)
    check_backends(names or ())
    reasons = []
    for device in _devices(names, checked_device_type(device_type, op.name)):
        for contender in ranking(op, device, names).contenders:
            if contender.backend == PARTS and PARTS not in (names or ()):  # whether it can run depends on the inputs
                continue
            if contender.excluded_because is None:
                return None
            reasons.append(f"   {contender.id} on {device}: {contender.excluded_because}")
    return reasons


def _devices(names: tuple[str, ...] | None, device_type: str | None) -> list[torch.device]:
    """With no inputs to tell: the device that was asked for, else each named backend's own, else the default."""
    if device_type or not names:
        return [current_device(device_type)]
    types = []
    for name in (backend_of(name) for name in names):
        backend = plugins()[name].backend() if name in plugins() and not shut_out(name) else None
        own = backend.device_type if backend and backend.device_type != "any" else None
        types.append("cpu" if name == "cpu" else own)
    return [current_device(each) for each in dict.fromkeys(types)]
