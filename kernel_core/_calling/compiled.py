"""Ops under torch.compile.

Dynamo cannot read a scope, so a call without gradients becomes an opaque torch op that dispatches when it runs. Any
other call inlines the reference, which Inductor fuses and differentiates.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import _torch
from .._contracts.op import Arguments, Op
from .._contracts.parameters import Parameter
from .._errors import BackendError, KernelCoreError, NoKernelError
from .._quantized import QuantizedWeight
from .._selection.named import backend_names, check_backends
from .._selection.ranking import reference_kernel
from .._torch import run_while_tracing
from .autocast import autocast_casts, autocast_dtype
from .placement import checked_device_type, current_device

_SCHEMA_TYPES = {"tensor": "Tensor", "int": "SymInt", "dtype": "ScalarType"}
_library = torch.library.Library("kernel_core", "FRAGMENT")
_by_torch_name: dict[str, "Compiled"] = {}


class Compiled:
    """One op as `torch.ops.kernel_core.<name>`. Its arguments are all positional, and end in backend, device_type."""

    reference: Callable[..., Any]  # set when it is first inlined

    def __init__(self, op: Op, call: Callable[..., Any]) -> None:
        self.op, self._call = op, call
        self.name = op.name.replace("::", "__")
        while self.name in _by_torch_name:  # defined again, as a notebook's cell is run again
            self.name += "_again"
        _by_torch_name[self.name] = self
        parameters = ", ".join(_schema(parameter, op) for parameter in op.parameters)
        returns = ", ".join(["Tensor"] * op.returns)
        options = f"{', ' if parameters else ''}str? backend=None, str? device_type=None"
        _library.define(f"{self.name}({parameters}{options}) -> ({returns})", tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(self.name, self._run, "CompositeExplicitAutograd")
        _library.impl(self.name, self._differentiate, "Autograd")
        _torch.register_fake(_library, self.name, self._describe)
        self.opaque = getattr(torch.ops.kernel_core, self.name).default

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What Dynamo sees of a call."""
        op, named = self.op, dict(kwargs)
        backend, device_type = named.pop("backend", None), named.pop("device_type", None)
        arguments = op.bind(args, named)
        arrays = [value for value in arguments.values() if isinstance(value, (torch.Tensor, np.ndarray))]
        arguments = op.checked({p.name: _as_tensor(p, arguments[p.name]) for p in op.parameters})
        names = backend_names(backend, op.name)
        if problem := _wrong_option(op.name, names, device_type):
            raise BackendError(problem)

        tensors = _tensors(arguments)
        where = tensors[0].device.type if tensors else None
        lower = autocast_dtype(where) if where else None
        if where and lower:
            for name, dtype in autocast_casts(op, arguments, where, lower).items():
                arguments[name] = arguments[name].to(dtype)

        if tensors and not _must_inline(tensors) and not (lower and op.autocast is None):
            result = self.opaque(*_flattened(op, arguments), ",".join(names) if names else None, device_type)
        elif where and lower and op.autocast is not None:
            with torch.autocast(where, enabled=False):
                result = self._inline(arguments)
        elif not tensors and device_type:
            with torch.device(device_type):
                result = self._inline(arguments)
        else:
            result = self._inline(arguments)
        if arrays and isinstance(arrays[0], np.ndarray) and op.returns:
            return result.numpy() if op.returns == 1 else tuple([each.numpy() for each in result])
        return result

    def _inline(self, arguments: Arguments) -> Any:
        if problem := _load_reference(self.name):
            raise NoKernelError(problem)
        return self.reference(**arguments)

    def _unflattened(self, flat: tuple[Any, ...]) -> tuple[Arguments, dict[str, Any]]:
        values = iter(flat)
        arguments = {}
        for parameter in self.op.parameters:
            value = next(values)
            if parameter.kind == "quantized":
                scales, (outputs, inputs, bits, group_size) = next(values), next(values)
                if value is not None:
                    value = QuantizedWeight(value, scales, (outputs, inputs), int(bits), int(group_size))
            arguments[parameter.name] = value
        backend, device_type = next(values, None), next(values, None)
        options = {"backend": backend.split(",")} if backend else {}
        return arguments, options | {"device_type": device_type} if device_type else options

    def _run(self, *flat: Any) -> Any:
        """Compiled code trusts `_describe`, so a kernel's result is held to it as far as that is cheap."""
        arguments, options = self._unflattened(flat)
        result = self._call(**arguments, **options)
        if not self.op.returns:
            return None
        seen = [tensor.untyped_storage() for tensor in _tensors(arguments)]
        expected = self.op.outputs(**arguments) if self.op.outputs else None
        outputs = []
        for index, output in enumerate([result] if self.op.returns == 1 else result):
            if expected and (output.shape, output.dtype) != expected[index]:
                came = (tuple(output.shape), output.dtype)
                raise KernelCoreError(f"a kernel for {self.op.name} returned {came}, expected {expected[index]}")
            shared = any(output.untyped_storage() is storage for storage in seen)
            if shared or output.storage_offset() or not output.is_contiguous():
                output = output.clone(memory_format=torch.contiguous_format)
            seen.append(output.untyped_storage())
            outputs.append(output)
        return outputs[0] if self.op.returns == 1 else tuple(outputs)

    def _differentiate(self, *flat: Any) -> Any:
        """A call that needs a gradient goes the eager way, above autograd, so that nothing opaque can drop it."""
        arguments = [item for value in flat for item in (value if isinstance(value, list) else [value])]
        if _needs_grad([value for value in arguments if isinstance(value, torch.Tensor)]):
            named, options = self._unflattened(flat)
            return self._call(**named, **options)
        with _torch.below_autograd():
            return self.opaque(*flat)

    def _describe(self, *flat: Any) -> Any:
        arguments, options = self._unflattened(flat)
        if self.op.outputs:
            shapes = self.op.outputs(**arguments)
        else:
            result: Any = reference_kernel(self.op).kernel.fn(**arguments) if self.op.returns else ()
            shapes = [(each.shape, each.dtype) for each in ([result] if self.op.returns == 1 else result)]
        devices = [tensor.device for tensor in _tensors(arguments) if tensor.device.type != "cpu"]
        device = devices[0] if devices else current_device(options.get("device_type", "cpu"))
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in shapes]
        return outputs[0] if self.op.returns == 1 else tuple(outputs) or None


def _schema(parameter: Parameter, op: Op) -> str:
    name, optional = parameter.name, "?" if parameter.nullable else ""
    if parameter.kind == "quantized":
        return f"Tensor{optional} {name}_codes, Tensor{optional} {name}_scales, SymInt[] {name}_format"
    written = f"(w{op.mutates.index(name)}!)" if name in op.mutates else ""
    return f"{_SCHEMA_TYPES.get(parameter.kind, parameter.kind)}{written}{'[]' * parameter.many}{optional} {name}"


def _flattened(op: Op, arguments: Arguments) -> list[Any]:
    flat: list[Any] = []
    for parameter in op.parameters:
        value = arguments[parameter.name]
        if parameter.kind != "quantized":
            flat.append(list(value) if isinstance(value, tuple) else value)
        elif value is None:
            flat += [None, None, [0, 0, 0, 0]]
        else:
            flat += [value.codes, value.scales, [value.shape[0], value.shape[1], value.bits, value.group_size]]
    return flat


def _as_tensor(parameter: Parameter, value: Any) -> Any:
    return torch.from_numpy(value) if parameter.kind == "tensor" and isinstance(value, np.ndarray) else value


def _tensors(arguments: Arguments) -> list[torch.Tensor]:
    tensors = []
    for value in arguments.values():
        if isinstance(value, QuantizedWeight):
            tensors += [value.codes, value.scales]
        else:
            items = value if isinstance(value, (list, tuple)) else [value]
            tensors += [item for item in items if isinstance(item, torch.Tensor)]
    return tensors


def _needs_grad(tensors: list[torch.Tensor]) -> bool:
    return _torch.forward_ad_active() or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))


def _must_inline(tensors: list[torch.Tensor]) -> bool:
    special = any(type(each) not in _torch.ORDINARY_TYPES for each in tensors)
    return special or _needs_grad(tensors) or _torch.functorch_active() or _is_exporting()


@run_while_tracing
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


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
