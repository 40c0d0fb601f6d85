"""Copies of a call's arguments that kernels cannot tell from the originals."""

from dataclasses import replace
from typing import Any

import torch

from .._contracts.op import Arguments, Op
from .._plugins.call import Call
from .._quantized import QuantizedWeight
from .._specs import MAX_ALIGNMENT, TensorSpec
from ..testing._tensors import mapped, span

_SMALL = 4 << 20  # bytes


def twin(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment. The gaps of a view into a large buffer are never touched."""
    source, shape, strides = tensor.detach(), tensor.shape, tensor.stride()
    length = span(shape, strides)
    offset = source.data_ptr() % MAX_ALIGNMENT // source.itemsize
    memory = torch.empty(offset + length, dtype=source.dtype, device=source.device)
    copy = memory.as_strided(shape, strides, offset)
    if 0 in strides:  # torch refuses to write to an expanded tensor
        memory[offset:] = source.as_strided((length,), (1,))
    else:
        copy.copy_(source)
    return copy.requires_grad_(tensor.requires_grad)


def twins(arguments: Arguments) -> Arguments:
    return mapped(arguments, lambda _, tensor: twin(tensor), packed=True)


def snapshot(op: Op, call: Call, given: Arguments) -> Arguments:
    """The arguments as the kernel gets them, after autocast, to be used when the workload has ended.

    Weights are shared with the caller, and so is any large tensor that the op only reads.
    """

    def held(name: str, value: Any, spec: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return tuple(held(name, *pair) for pair in zip(value, spec, strict=True))
        if isinstance(value, QuantizedWeight):
            return replace(value, codes=value.codes.to(spec.device), scales=value.scales.to(spec.device))
        if not isinstance(spec, TensorSpec):
            return spec
        tensor = value.detach()
        if (tensor.dtype, tensor.device) != (spec.dtype, spec.device):
            tensor = tensor.to(spec.device, spec.dtype, memory_format=torch.contiguous_format)
        elif name in op.mutates or (tensor.nbytes <= _SMALL and not isinstance(value, torch.nn.Parameter)):
            tensor = twin(tensor)
        return tensor.requires_grad_() if call.needs_grad and spec.requires_grad else tensor

    return {name: held(name, given[name], spec) for name, spec in call.items()}
