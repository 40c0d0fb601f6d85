"""From a call's tensors to the metadata that selection sees."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .. import _torch
from .._errors import ArgumentError, bad_argument
from .._frozen import FrozenWeight, is_frozen, values_of
from .._ops.arguments import Arguments, map_items
from .._ops.op import Op
from .._quantized import QuantizedWeight
from .._selection.contenders import Request
from .._selection.named import backend_names
from .._specs import Device, QuantizedSpec, TensorSpec, converted, spec_of, spec_with
from .autocast import autocast_casts, autocast_dtype
from .placement import checked_device_type, infer_device

_META = torch.device("meta")


class CheckedCall(NamedTuple):
    request: Request
    casts: dict[str, torch.dtype]
    joining: set[str]  # pinned arguments, to be copied to the call's device
    autocast_off: bool  # autocast is on, and the casts have done its work
    has_tensors: bool


class _Survey:
    """Turns tensors into specs, and notes what selection must know of them."""

    def __init__(self, op: Op, specs_allowed: bool, has_cache_key: bool) -> None:
        self.op = op
        self.specs_allowed = specs_allowed
        self.has_cache_key = has_cache_key
        self.placed: list[tuple[str, Any]] = []
        self.requires_grad = False
        self.reference_only: str | None = None

    def spec(self, name: str, value: Any) -> Any:
        value = values_of(value)
        if isinstance(value, torch.Tensor):
            spec = spec_of(value, self._pointer(name, value))
            spec = spec_with(spec, frozen=True) if is_frozen(value) else spec
        elif isinstance(value, (list, tuple)):
            return [self.spec(name, item) for item in value]
        elif isinstance(value, QuantizedWeight):
            self._pointer(name, value.codes)
            self._pointer(name, value.scales)
            try:
                value.check()
            except ArgumentError as error:
                raise ArgumentError(f"{self.op.name}: argument '{name}': {error}") from None
            self.placed.append((name, value))
            return QuantizedSpec(value.shape, value.bits, value.group_size, value.device, is_frozen(value))
        elif isinstance(value, (TensorSpec, QuantizedSpec)):
            if not self.specs_allowed:
                raise bad_argument(name, "a spec", "data: only explain() takes specs", of=self.op.name)
            spec = value  # type: ignore[assignment]
        else:
            return value
        self.placed.append((name, value))
        self.requires_grad = self.requires_grad or getattr(spec, "requires_grad", False)
        return spec

    def _pointer(self, name: str, tensor: torch.Tensor) -> int:
        if self.has_cache_key:
            return tensor.data_ptr()
        if tensor.layout != torch.strided or tensor.is_nested:
            came = "a nested tensor" if tensor.is_nested else f"a tensor of layout {tensor.layout}"
            raise bad_argument(name, came, "a dense tensor", of=self.op.name)
        if torch.nn.parameter.is_lazy(tensor):
            raise bad_argument(name, "an uninitialized parameter", "a tensor with data", of=self.op.name)
        if kind := _torch.not_plain_memory(tensor):
            self.reference_only = self.reference_only or f"{name} is {kind}"
        if (not kind or _torch.owns_plain_storage(tensor)) and not _torch.fits_storage(tensor):
            came = "a tensor whose storage was freed or shrunk"
            raise bad_argument(name, came, "one whose storage holds all of its elements", of=self.op.name)
        return 0 if kind else tensor.data_ptr()


def check_call(
    op: Op,
    arguments: Arguments,
    backend: object,
    device_type: object,
    *,
    specs_allowed: bool = False,
    assumed: Device | None = None,
    has_cache_key: bool = False,
) -> CheckedCall:
    """Check a call whose arrays are tensors already, and describe it as the kernel would receive it.

    A call that `has_cache_key` has already passed the checks of its tensors' memory and torch's state.
    """
    if not has_cache_key and _torch.jit_tracing():
        with _torch.jit_trace_paused():
            checked = check_call(op, arguments, backend, device_type, specs_allowed=specs_allowed, assumed=assumed)
        return checked._replace(request=checked.request._replace(reference_only="torch.jit.trace is active"))

    named, wanted = backend_names(backend, op.name), checked_device_type(device_type, op.name)
    survey = _Survey(op, specs_allowed, has_cache_key)
    specs = dict(arguments)
    for parameter in op.parameters:
        if parameter.holds_tensors and specs[parameter.name] is not None:
            specs[parameter.name] = survey.spec(parameter.name, specs[parameter.name])
    for name in op.mutates:
        check_writable(op, name, specs[name])
    reference_only = None if has_cache_key else survey.reference_only or _torch.interception()

    if assumed is None:
        device, joining = infer_device(op, survey.placed, wanted)
    elif wanted in (None, assumed.type):
        device, joining = torch.device(assumed.type, assumed.index or 0), {name for name, _ in survey.placed}
    else:
        raise bad_argument("device_type", repr(wanted), f"'{assumed.type}', as assume= says", of=op.name)
    specs |= map_items({name: specs[name] for name in joining}, lambda _, spec: _moved(spec, device, assumed is None))
    if device == _META:
        reference_only = reference_only or "the device is meta"

    lower = autocast_dtype(device.type) if _torch.any_autocast() else None
    casts = autocast_casts(op, specs, device.type, lower) if lower else {}
    for name, dtype in casts.items():
        specs[name] = converted(specs[name], dtype, specs[name].device)
    if lower and op.autocast is None:
        reference_only = reference_only or "autocast is on, and the op declares no rule for it"

    needs_grad = survey.requires_grad and torch.is_grad_enabled()
    request = Request(op, op.checked(specs), assumed or device, needs_grad, reference_only, named)
    return CheckedCall(request, casts, joining, bool(lower and op.autocast), bool(survey.placed))


def check_writable(op: Op, name: str, spec: Any) -> None:
    for each in spec if isinstance(spec, (list, tuple)) else [spec]:
        if isinstance(each, FrozenWeight) or getattr(each, "frozen", False):
            raise bad_argument(name, "a frozen weight", "a tensor, since the op writes to it", of=op.name)
    if isinstance(spec, TensorSpec) and 0 not in spec.shape:
        for size, stride in zip(spec.shape, spec.strides, strict=True):
            if stride == 0 and size > 1:
                expected = "one with memory for each element, since the op writes to it"
                raise bad_argument(name, "an expanded tensor", expected, of=op.name)


def _moved(spec: Any, device: torch.device, copied: bool) -> Any:
    if isinstance(spec, TensorSpec) and copied and spec.device.type == "cpu":
        return converted(spec, spec.dtype, device)
    return replace(spec, device=device) if isinstance(spec, (TensorSpec, QuantizedSpec)) else spec
