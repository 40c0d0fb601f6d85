"""What Dynamo traces of an op.

Dynamo cannot read a scope, so a call becomes an opaque torch op that dispatches when it runs. Where only the reference
can serve, that is inlined instead, for Inductor to fuse and differentiate; unless it would ignore `backend=` or
`device_type=`, and then the call leaves the graph.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import _cache, _torch
from .._errors import BackendError, KernelCoreError, NoKernelError
from .._frozen import FrozenWeight, values_of
from .._ops.arguments import Arguments, items, tensors_of
from .._ops.op import Op
from .._ops.parameters import Parameter
from .._plugins.records import CPU, PARTS, REFERENCE, backend_of
from .._selection.binding import traced
from .._selection.named import backend_names, check_backends
from .._selection.process import OWN_REFERENCE, is_reference
from .._selection.ranking import ranking, reference_kernel
from .._torch import run_while_tracing
from .autocast import autocast_casts, autocast_dtype
from .placement import checked_device_type
from .request import check_writable
from .torch_op import TorchOp, flattened, needs_grad

_by_torch_name: dict[str, "Compiled"] = {}


class Compiled:
    """One op under torch.compile."""

    # Each is set when it is first needed.
    reference: Callable[..., Any]
    uncompiled: Callable[..., Any]

    def __init__(self, op: Op, call: Callable[..., Any]) -> None:
        self.op, self.call = op, call
        self.name = op.name.replace("::", "__")
        while self.name in _by_torch_name:  # defined again, as a notebook's cell is run again
            self.name += "_again"
        _by_torch_name[self.name] = self
        self.torch_op = TorchOp(self.name, op, call)
        self.opaque = self.torch_op.opaque

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What Dynamo sees of a call."""
        op, named = self.op, dict(kwargs)
        backend, device_type = named.pop("backend", None), named.pop("device_type", None)
        arguments = op.bind(args, named)
        for name in op.mutates:
            check_writable(op, name, arguments[name])
        frozen = any(isinstance(value, FrozenWeight) for _, value in items(arguments))
        arrays = [value for _, value in items(arguments) if isinstance(value, (torch.Tensor, np.ndarray))]
        arguments = op.checked({p.name: _as_tensor(p, arguments[p.name]) for p in op.parameters})
        names = backend_names(backend, op.name)
        if problem := _wrong_option(op.name, names, device_type):
            raise BackendError(problem)

        tensors = tensors_of(arguments)
        where = tensors[0].device.type if tensors else None
        lower = autocast_dtype(where) if where else None
        if where and lower:
            for name, dtype in autocast_casts(op, arguments, where, lower).items():
                arguments[name] = arguments[name].to(dtype)

        inline = not tensors or _must_inline(tensors) or bool(lower and op.autocast is None)
        if not inline and needs_grad(tensors):
            inline = _cache.training.may_inline and _only_the_reference_trains(self.name, tensors[0].device, names)
            inline = inline or not _one_place(tensors, device_type)
        if not inline:
            options = (",".join(names or ()) or None, device_type, ",".join(traced.tokens) or None)
            result = self.opaque(*flattened(op, arguments), *options)
        elif not _is_exporting() and not (_one_place(tensors, device_type) and _allows_reference(names, where)):
            _load_uncompiled(self.name)
            return self.uncompiled(*args, **kwargs)
        elif where and lower and op.autocast is not None:
            with torch.autocast(where, enabled=False):
                result = self._inline(arguments)
        elif not tensors and device_type:
            with torch.device(device_type):
                result = self._inline(arguments)
        else:
            result = self._inline(arguments)
        if inline and frozen and op.body and op.returns:  # it may be a view of a frozen weight's private values
            result = result.clone() if op.returns == 1 else tuple([each.clone() for each in result])
        if arrays and isinstance(arrays[0], np.ndarray) and op.returns:
            return result.numpy() if op.returns == 1 else tuple([each.numpy() for each in result])
        return result

    def _inline(self, arguments: Arguments) -> Any:
        if problem := _load_reference(self.name):
            raise NoKernelError(problem)
        return self.reference(**arguments)


def compiled_op(op: Op) -> Compiled:
    return next(each for each in _by_torch_name.values() if each.op is op)


def _as_tensor(parameter: Parameter, value: Any) -> Any:
    if parameter.kind == "tensor" and parameter.many and isinstance(value, (list, tuple)):
        return [_as_tensor(parameter, item) for item in value]
    return torch.from_numpy(value) if parameter.kind == "tensor" and isinstance(value, np.ndarray) else values_of(value)


def _one_place(tensors: list[torch.Tensor], device_type: str | None) -> bool:
    return all(each.device == tensors[0].device and device_type in (None, each.device.type) for each in tensors)


@run_while_tracing
def _allows_reference(names: tuple[str, ...] | None, where: str | None) -> bool:
    allowing = {REFERENCE, OWN_REFERENCE, *[CPU] * (where in (None, CPU))}
    return names is None or any(name in allowing or is_reference(name) for name in map(backend_of, names))


def _must_inline(tensors: list[torch.Tensor]) -> bool:
    special = any(type(each) not in _torch.ORDINARY_TYPES for each in tensors)
    return special or _torch.forward_ad_active() or _torch.functorch_active() or _is_exporting()


@run_while_tracing
def _only_the_reference_trains(torch_name: str, device: torch.device, names: tuple[str, ...] | None) -> bool:
    """With the installed plugins and the environment's settings. The ops in a composite's body ask for themselves."""
    op = _by_torch_name[torch_name].op
    ranked = contextvars.Context().run(ranking, op, device, names)
    able = [each.registered for each in ranked.contenders if not each.excluded_because and each.backend != PARTS]
    training = [each for each in able if each and (each.kernel.gradient or each.kernel.differentiable)]
    unsteered = not (ranked.strict or ranked.policy.profile or (names and op.parts))
    return unsteered and len(training) == 1 and training[0] is reference_kernel(op)


@run_while_tracing
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


@run_while_tracing
def _load_uncompiled(torch_name: str) -> bool:
    compiled = _by_torch_name[torch_name]
    if not hasattr(compiled, "uncompiled"):
        reason = (
            f"{compiled.op.name}: compiled code would inline the reference here, as it does for a tensor subclass, "
            "but backend= leaves the reference out, or the tensors are not all on the call's device"
        )
        compiled.uncompiled = torch.compiler.disable(compiled.call, reason=reason)
    return True


# Dynamo cannot follow plugin discovery, so these two run outside it. They hand back an error's message, since Dynamo
# would report the error as its own; raised in traced code, it sends the call the eager way, which raises it properly.
@run_while_tracing
def _wrong_option(op: str, names: tuple[str, ...] | None, device_type: object) -> str | None:
    try:
        check_backends(names or ())
        checked_device_type(device_type, op)
    except KernelCoreError as error:
        return str(error)
    return None


@run_while_tracing
def _load_reference(torch_name: str) -> str | None:
    compiled = _by_torch_name[torch_name]
    try:
        compiled.reference = reference_kernel(compiled.op).kernel.fn
    except NoKernelError as error:
        return str(error)
    return None
