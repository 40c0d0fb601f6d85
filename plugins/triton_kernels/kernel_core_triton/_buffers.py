"""Tensors and quantized weights without their data: all that a launcher sees of a call."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch

import kernel_core as kc

Sizes = tuple[int, ...]


@dataclass(slots=True)
class Buffer:
    """`name` is how a plan's code reaches the tensor. A view has its base's."""

    name: str
    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    misalignment: int = 0  # bytes past a multiple of 16
    requires_grad: bool = False

    def numel(self) -> int:
        return prod(self.shape)

    def span(self) -> int:
        """Elements from the first to the last."""
        ends = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in ends)

    def is_contiguous(self) -> bool:
        dense = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == expected for size, stride, expected in dense)

    def expanded(self, shape: Sizes) -> "Buffer":
        own = [stride * (size != 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))

    def permuted(self, *order: int) -> "Buffer":
        shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    # What Triton asks of a tensor when it compiles. AMD's binaries differ for a range of over 2 GiB.
    def data_ptr(self) -> int:
        return self.misalignment

    def ptr_range(self) -> int:
        return self.span() * self.dtype.itemsize


@dataclass(slots=True)
class Codes:
    codes: Buffer
    scales: Buffer
    shape: tuple[int, int]
    bits: int
    group_size: int


def dense_strides(shape: Sizes) -> Sizes:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def layouts_of(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: _layout_of(name, each) for name, each in arguments.items()}


def _layout_of(name: str, value: Any) -> Any:
    if isinstance(value, kc.QuantizedWeight):
        parts = _layout_of(f"{name}.codes", value.codes), _layout_of(f"{name}.scales", value.scales)
        return Codes(*parts, value.shape, value.bits, value.group_size)
    if isinstance(value, torch.Tensor):
        return Buffer(name, tuple(value.shape), value.stride(), value.dtype, value.data_ptr() % 16, value.requires_grad)
    return value
