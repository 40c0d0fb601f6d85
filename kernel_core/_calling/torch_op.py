"""An op as `torch.ops.kernel_core.<name>`: opaque to compilers, and dispatched when it runs."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch

from .. import _torch
from .._errors import KernelCoreError
from .._ops.arguments import Arguments, as_outputs, tensors_of
from .._ops.op import Op
from .._ops.parameters import Parameter
from .._quantized import QuantizedWeight
from .._selection.binding import run_with_tokens
from .._selection.ranking import reference_kernel
from .placement import current_device

_SCHEMA_TYPES = {"tensor": "Tensor", "int": "SymInt", "dtype": "ScalarType"}
_OPTIONS = ["str? backend=None", "str? device_type=None", "str? bound_layer_tokens=None"]
_library = torch.library.Library("kernel_core", "FRAGMENT")


class TorchOp:
    """Its arguments are all positional: the op's own, `flattened`, and then `_OPTIONS`, with commas for lists."""

    def __init__(self, name: str, op: Op, call: Callable[..., Any]) -> None:
        self.op, self._call = op, call
        # For an op whose body decides its outputs: the dtypes that compiled code was told to expect.
        self._promised: dict[Hashable, set[tuple[torch.dtype, ...]]] = {}
        parameters = ", ".join([*(_schema(parameter, op) for parameter in op.parameters), *_OPTIONS])
        returns = ", ".join(["Tensor"] * op.returns)
        _library.define(f"{name}({parameters}) -> ({returns})", tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        _library.impl(name, self._differentiate, "Autograd")
        _torch.register_fake(_library, name, self._describe)
        self.opaque = getattr(torch.ops.kernel_core, name).default

    def _unflattened(self, flat: tuple[Any, ...]) -> tuple[Arguments, Callable[..., Any], str | None]:
        """The op's arguments, the callable that applies the options, and the device type."""
        values = iter(flat)
        arguments = {}
        for parameter in self.op.parameters:
            value = next(values)
            if parameter.takes_quantized:
                scales, (outputs, inputs, bits, group_size) = next(values), next(values)
                if scales is not None:
                    value = QuantizedWeight(value, scales, (outputs, inputs), int(bits), int(group_size))
            arguments[parameter.name] = value
        backend, device_type, tokens = next(values, None), next(values, None), next(values, None)
        call = partial(self._call, backend=backend.split(",")) if backend else self._call
        call = partial(call, device_type=device_type) if device_type else call
        return arguments, partial(run_with_tokens, tokens.split(","), call) if tokens else call, device_type

    def _run(self, *flat: Any) -> Any:
        """Compiled code trusts `_describe`, so a kernel's result is held to it as far as that is cheap."""
        arguments, call, _ = self._unflattened(flat)
        result = call(**arguments)
        if not self.op.returns:
            return None
        seen = [tensor.untyped_storage() for tensor in tensors_of(arguments)]
        expected = self.op.outputs(arguments) if self.op.outputs else None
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
        promised = self._promised and self._promised.get(_kinds(arguments.values()))
        if promised and (dtypes := tuple(output.dtype for output in outputs)) not in promised:
            raise KernelCoreError(f"a kernel for {self.op.name} returned {dtypes}, expected {next(iter(promised))}")
        return outputs[0] if self.op.returns == 1 else tuple(outputs)

    def _differentiate(self, *flat: Any) -> Any:
        """A call that needs a gradient goes the eager way, above autograd, so that nothing opaque can drop it."""
        if needs_grad(tensors_of(dict(enumerate(flat)))):
            named, call, _ = self._unflattened(flat)
            return call(**named)
        with _torch.below_autograd():
            return self.opaque(*flat)

    def _describe(self, *flat: Any) -> Any:
        arguments, _, device_type = self._unflattened(flat)
        if self.op.outputs:
            shapes = self.op.outputs(arguments)
        else:
            result = reference_kernel(self.op).kernel.fn(**arguments) if self.op.returns else None
            shapes = [(each.shape, each.dtype) for each in as_outputs(result)]
            self._promised.setdefault(_kinds(arguments.values()), set()).add(tuple(dtype for _, dtype in shapes))
        devices = [tensor.device for tensor in tensors_of(arguments) if tensor.device.type != "cpu"]
        device = devices[0] if devices else current_device(device_type or "cpu")
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in shapes]
        return outputs[0] if self.op.returns == 1 else tuple(outputs) or None


def _schema(parameter: Parameter, op: Op) -> str:
    name, optional = parameter.name, "?" if parameter.nullable else ""
    if parameter.takes_quantized:
        return f"Tensor{optional} {name}_codes, Tensor? {name}_scales, SymInt[] {name}_format"
    written = f"(w{op.mutates.index(name)}!)" if name in op.mutates else ""
    return f"{_SCHEMA_TYPES.get(parameter.kind, parameter.kind)}{written}{'[]' * parameter.many}{optional} {name}"


def flattened(op: Op, arguments: Arguments) -> list[Any]:
    flat: list[Any] = []
    for parameter in op.parameters:
        value = arguments[parameter.name]
        if not parameter.takes_quantized:
            flat.append(list(value) if isinstance(value, tuple) else value)
        elif not isinstance(value, QuantizedWeight):
            flat += [value, None, [0, 0, 0, 0]]
        else:
            flat += [value.codes, value.scales, [value.shape[0], value.shape[1], value.bits, value.group_size]]
    return flat


def _kinds(flat: Iterable[Any]) -> Hashable:
    """What may decide the dtypes of a body's outputs. Numbers are left out, since they may be symbolic."""
    kinds: list[Hashable] = []
    for value in flat:
        if isinstance(value, torch.Tensor):
            kinds.append((value.dtype, value.dim()))
        elif isinstance(value, (list, tuple)):
            kinds.append(_kinds(value))
        else:
            kinds.append(value if isinstance(value, (bool, str, torch.dtype)) else value is None)
    return tuple(kinds)


def needs_grad(given: list[torch.Tensor]) -> bool:
    return _torch.forward_ad_active() or (torch.is_grad_enabled() and any(each.requires_grad for each in given))
