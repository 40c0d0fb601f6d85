"""An op as `torch.ops.kernel_core.<name>`: opaque to compilers, and dispatched when it runs."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._errors import KernelCoreError
from .._ops.arguments import Arguments, as_outputs, map_items, tensors, tensors_of
from .._ops.op import Op
from .._ops.parameters import Parameter
from .._quantized import QuantizedWeight
from .._selection.binding import run_with_tokens
from .._selection.ranking import reference_kernel
from . import handles
from .placement import current_device

_SCHEMA_TYPES = {"tensor": "Tensor", "int": "SymInt", "dtype": "ScalarType"}
_OPTIONS = ["str? backend=None", "str? device_type=None", "str? bound_layer_tokens=None"]
_library = torch.library.Library("kernel_core", "FRAGMENT")


def _define(name: str, signature: str, run: Callable[..., Any], describe: Callable[..., Any], *tags: Any) -> Any:
    _library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag, *tags])
    _library.impl(name, run, "CompositeExplicitAutograd")
    _torch.register_fake(_library, name, describe)
    return getattr(torch.ops.kernel_core, name).default


def _define_half(name: str, signature: str, run: Callable[..., Any], describe: Callable[..., Any]) -> Any:
    """One of the two ops that a handle joins. A CUDA graph would replay them without making one."""
    return _define(name, signature, run, describe, torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)


class TorchOp:
    """Its arguments are all positional: the op's own, `flattened`, and then `_OPTIONS`, with commas for lists."""

    def __init__(self, name: str, op: Op, call: Callable[..., Any]) -> None:
        self.op, self._name, self._call = op, name, call
        # For an op whose body decides its outputs: the dtypes that compiled code was told to expect.
        self._promised: dict[Hashable, set[tuple[torch.dtype, ...]]] = {}
        parameters = ", ".join([*(_schema(parameter, op.mutates) for parameter in op.parameters), *_OPTIONS])
        self._signature = f"({parameters}) -> ({', '.join(['Tensor'] * op.returns)})"
        self.opaque = _define(name, self._signature, self._run, self._describe)
        _library.impl(name, self._differentiate, "Autograd")

    @cached_property
    def inference(self) -> Any:
        """For a call that is known to need no gradient, which then enters Python once and not twice."""
        name = f"{self._name}__inference"
        defined = _define(name, self._signature, self._run, self._describe)
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return defined

    def _unflattened(self, flat: Sequence[Any]) -> tuple[Arguments, Callable[..., Any], str | None]:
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
        arguments, call, _ = self._unflattened(flat)
        return self._as_result(self._held(arguments, call(**arguments), _tensors_in(flat)))

    def _as_result(self, outputs: Sequence[Tensor]) -> Any:
        return outputs[0] if self.op.returns == 1 else tuple(outputs) or None

    def _held(self, arguments: Arguments, result: Any, given: list[Tensor]) -> list[Tensor]:
        """Compiled code trusts `_describe`, so a kernel's result is held to it as far as that is cheap."""
        outputs = as_outputs(result) if self.op.returns else []
        for output, expected in zip(outputs, self.op.outputs(arguments) if self.op.outputs else (), strict=False):
            if (output.shape, output.dtype) != expected:
                came = (tuple(output.shape), output.dtype)
                raise KernelCoreError(f"a kernel for {self.op.name} returned {came}, expected {expected}")
        promised = self._promised and self._promised.get(_kinds(arguments.values()))
        if promised and (dtypes := tuple(output.dtype for output in outputs)) not in promised:
            raise KernelCoreError(f"a kernel for {self.op.name} returned {dtypes}, expected {next(iter(promised))}")
        return handles.own_memory(outputs, given)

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
        return self._as_result([torch.empty(shape, dtype=dtype, device=device) for shape, dtype in shapes])

    def _differentiate(self, *flat: Any) -> Any:
        """A call that needs a gradient goes the eager way, above autograd; but a tracer gets the two halves."""
        given = _tensors_in(flat)
        if not needs_grad(given):
            with _torch.below_autograd():
                return self.opaque(*flat)
        arguments, call, _ = self._unflattened(flat)
        if not _torch.is_tracing_gradients(given):
            return call(**arguments)
        # What the op writes to, the halves return instead. The copies are what the backward half is given.
        written = self._written(arguments)
        inputs = [each.clone() if any(each is other for other in written) else each for each in given]
        outputs = _Halves.apply(self._forward_half, flat, *inputs)  # type: ignore[no-untyped-call]
        for target, value in zip(written, outputs[self.op.returns :], strict=True):
            target.copy_(value)
        return self._as_result(outputs[: self.op.returns])

    def _written(self, arguments: Arguments) -> list[Tensor]:
        return [each for name, each in tensors(arguments) if name in self.op.mutates]

    @cached_property
    def _forward_half(self) -> Any:
        parameters = ", ".join(["bool[] needs", *(_schema(each, ()) for each in self.op.parameters), *_OPTIONS])
        return _define_half(f"{self._name}__forward", f"({parameters}) -> Tensor[]", self._record, self._describe_half)

    def _record(self, needs: list[bool], *flat: Any) -> list[Tensor]:
        def run(inputs: list[Tensor]) -> list[Tensor]:
            arguments, call, _ = self._unflattened(_with_tensors(flat, inputs))
            written = {name: arguments[name] for name in self.op.mutates}
            arguments |= map_items(written, lambda _, each: each if each is None else each.clone())
            results = self._held(arguments, call(**arguments), tensors_of(arguments))
            return results + handles.own_memory(self._written(arguments), results)

        outputs, handle = handles.record(run, _tensors_in(flat), needs)
        return [*outputs, handle]

    def _describe_half(self, needs: list[bool], *flat: Any) -> list[Tensor]:
        written = [each.new_empty(each.shape) for each in self._written(self._unflattened(flat)[0])]
        return [*as_outputs(self._describe(*flat)), *written, torch.empty(1, dtype=torch.int64, device="cpu")]


@cache
def _backward_half() -> Any:
    def describe(handle: Tensor, grads: list[Tensor | None], inputs: list[Tensor], needs: list[bool]) -> list[Tensor]:
        return [each.new_empty(each.shape) for each in itertools.compress(inputs, needs)]

    signature = "(Tensor handle, Tensor?[] grads, Tensor[] inputs, bool[] needs) -> Tensor[]"
    return _define_half("_backward", signature, handles.gradients, describe)


class _Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, half: Any, flat: tuple[Any, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.needs = list(ctx.needs_input_grad[2:])
        ctx.set_materialize_grads(False)
        _backward_half()  # a compiler's cache may hold a graph that names it
        with _torch.below_autograd():
            *outputs, handle = half(ctx.needs, *_with_tensors(flat, inputs))
        ctx.save_for_backward(handle, *inputs)
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        handle, *inputs = ctx.saved_tensors
        with _torch.below_autograd():
            found = iter(_backward_half()(handle, list(grads), inputs, ctx.needs))
        return None, None, *[next(found) if need else None for need in ctx.needs]


def _tensors_in(flat: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in flat:  # each call pays for this
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def _with_tensors(flat: Sequence[Any], inputs: Iterable[Tensor]) -> list[Any]:
    new = iter(inputs)
    return list(
        map_items(dict(enumerate(flat)), lambda _, each: next(new) if isinstance(each, Tensor) else each).values()
    )


def _schema(parameter: Parameter, mutates: tuple[str, ...]) -> str:
    name, optional = parameter.name, "?" if parameter.nullable else ""
    if parameter.takes_quantized:
        return f"Tensor{optional} {name}_codes, Tensor? {name}_scales, SymInt[] {name}_format"
    written = f"(w{mutates.index(name)}!)" if name in mutates else ""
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
