"""What a call does, worked out once from its tensors' layouts: the buffers to allocate, and the launches.

A launcher never sees data. It gets a `Buffer` for each tensor, adds to a `Draft`, and returns the buffers that are its
result. The `Plan` made from that serves every later call with the same layouts.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

import kernel_core as kc

from ._launch import Launch, current_device_and_stream
from ._target import Target, Tuning

Sizes = tuple[int, ...]
Plan = Callable[[list[Tensor], list[Any]], Any]  # takes the call's tensors and their addresses, and adds to both lists


@dataclass(slots=True)
class Buffer:
    """A tensor without its data. `slot` is its place among a plan's tensors, which its views share."""

    slot: int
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
    """A `kc.QuantizedWeight` without its data."""

    codes: Buffer
    scales: Buffer
    shape: tuple[int, int]
    bits: int
    group_size: int


def dense_strides(shape: Sizes) -> Sizes:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def buffers_for(arguments: dict[Any, Any]) -> tuple[dict[Any, Any], list[Tensor]]:
    """What a launcher sees of the arguments, and their tensors by slot."""
    tensors: list[Tensor] = []
    return {name: _buffer_for(each, tensors) for name, each in arguments.items()}, tensors


def _buffer_for(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, kc.QuantizedWeight):
        parts = _buffer_for(whole_words(value.codes), tensors), _buffer_for(value.scales, tensors)
        return Codes(*parts, value.shape, value.bits, value.group_size)
    if not isinstance(value, Tensor):
        return value
    tensors.append(value)
    layout = tuple(value.shape), value.stride(), value.dtype, value.data_ptr() % 16
    return Buffer(len(tensors) - 1, *layout, value.requires_grad)


def whole_words(codes: Tensor) -> Tensor:
    """Kernels read four bytes at once, and a view into a larger buffer of bytes may start anywhere."""
    return codes.clone() if codes.data_ptr() % 4 else codes


@dataclass(slots=True)
class Draft:
    target: Target
    given: int  # tensors that come with the call
    buffers: list[Buffer] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    library_kernels: list[Hashable] = field(default_factory=list)  # what picks each kernel of torch's that is checked

    @property
    def tuning(self) -> Tuning:
        return self.target.tuning

    def new(self, shape: Sizes, dtype: torch.dtype = torch.float32) -> Buffer:
        self.buffers.append(Buffer(self.given + len(self.buffers), shape, dense_strides(shape), dtype))
        return self.buffers[-1]

    def new_like(self, like: Buffer) -> Buffer:
        return self.new(like.shape, like.dtype)

    def launch(self, kernel: Any, programs: int, /, *args: Any, **options: Any) -> None:
        """Grids have one axis, because the other two end at 65,535."""
        if programs > self.tuning.most_programs:
            raise kc.KernelUnavailable("the call needs more programs than one launch can hold")
        if programs:
            named = [options.pop(each.name) for each in kernel.params[len(args) :]]
            self.launches.append(Launch(kernel, programs, (*args, *named), options))

    def plan(self, result: Any, binaries: Sequence[Any], device: torch.device) -> Plan:
        """`result` holds buffers, in tuples or as the arguments of a `partial`, which is called after the launches."""
        allocations = [partial(torch.empty, each.shape, dtype=each.dtype, device=device) for each in self.buffers]
        finish, index = _resolver(result), device.index or 0
        # A launch picks its arguments from one list: the addresses, the stream, and then all constants.
        stream, constants, launches = self.given + len(allocations), list[Any](), []

        def place(value: Any) -> int:
            if type(value) is Buffer:
                return value.slot
            constants.append(value)
            return stream + len(constants)

        for launch, binary in zip(self.launches, binaries, strict=True):
            rest = (binary.function, binary.packed_metadata, None, None, None, *launch.arguments)
            places = (*map(place, (launch.programs, 1, 1)), stream, *map(place, rest))
            launches.append((binary.run, itemgetter(*places)))
        if not launches:
            return lambda tensors, _: finish(tensors + [allocate() for allocate in allocations])
        current_device, current_stream = current_device_and_stream()

        def run(tensors: list[Tensor], values: list[Any]) -> Any:
            for allocate in allocations:
                tensors.append(new := allocate())
                values.append(new.data_ptr())
            values.append(current_stream(index))
            values += constants
            if current_device() == index:
                for start, pick in launches:
                    start(*pick(values))
            else:  # a binary belongs to one device's context
                with torch.cuda.device(index):
                    for start, pick in launches:
                        start(*pick(values))
            return finish(tensors)

        return run


def _resolver(result: Any) -> Callable[[list[Tensor]], Any]:
    if type(result) is Buffer:
        return itemgetter(result.slot)
    if type(result) is tuple:
        if len(result) > 1 and all(type(each) is Buffer for each in result):
            return itemgetter(*[each.slot for each in result])
        parts = [_resolver(each) for each in result]
        return lambda tensors: tuple([part(tensors) for part in parts])
    if type(result) is partial:
        function, arguments = partial(result.func, **result.keywords), _resolver(result.args)
        return lambda tensors: function(*arguments(tensors))
    return lambda _: result
