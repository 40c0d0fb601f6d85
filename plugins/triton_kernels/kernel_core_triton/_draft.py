"""What a call does, worked out from its tensors' layouts alone: buffers, launches, and calls of torch's."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

import kernel_core as kc

from ._buffers import Buffer, Codes, Sizes, dense_strides
from ._launch import Launch
from ._target import Target, Tuning


class TorchCall(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    result: Buffer


@dataclass(slots=True)
class Draft:
    """A launcher adds to it, and returns the buffers that are its `result`."""

    target: Target
    like: "Draft | None" = None  # of the call that this small one stands in for
    splits: list[int] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)  # to be allocated
    steps: list[Launch | TorchCall] = field(default_factory=list)
    library_kernels: list[Hashable] = field(default_factory=list)  # what picks each kernel of torch's that is checked
    result: Any = None

    @property
    def tuning(self) -> Tuning:
        return self.target.tuning

    @property
    def launches(self) -> list[Launch]:
        return [each for each in self.steps if type(each) is Launch]

    def split(self, count: int) -> int:
        """Notes into how many shares a sum is cut. A stand-in cuts it as its model does, and so gets its binaries."""
        self.splits.append(self.like.splits[len(self.splits)] if self.like else count)
        return self.splits[-1]

    def new(self, shape: Sizes, dtype: torch.dtype = torch.float32) -> Buffer:
        self.buffers.append(Buffer(f"_new{len(self.buffers)}", shape, dense_strides(shape), dtype))
        return self.buffers[-1]

    def new_like(self, like: Buffer) -> Buffer:
        return self.new(like.shape, like.dtype)

    def reshaped(self, buffer: Buffer, shape: Sizes) -> Buffer:
        """For torch's calls. One that is yet to be allocated gets the shape then, which spares each call a view."""
        for index, each in enumerate(self.buffers):
            if each.name == buffer.name:
                self.buffers[index] = replace(each, shape=shape, strides=dense_strides(shape))
                return self.buffers[index]
        return self.call(torch.Tensor.view, buffer, *shape, shape=shape, dtype=buffer.dtype)

    def viewed(self, buffer: Buffer, shape: Sizes, strides: Sizes | None = None, offset: int = 0) -> Buffer:
        """A view that is a tensor of its own, so it serves kernels and torch alike. It is dense by default."""
        strides = strides or dense_strides(shape)
        if (shape, strides, offset) == (buffer.shape, buffer.strides, 0):
            return buffer
        view = self.call(_strided, buffer, shape, strides, offset, shape=shape, dtype=buffer.dtype)
        return replace(view, strides=strides, misalignment=(buffer.misalignment + offset * buffer.dtype.itemsize) % 16)

    def sliced(self, buffer: Buffer, part: range) -> Buffer:
        """Along the first axis."""
        return self.viewed(buffer, (len(part), *buffer.shape[1:]), buffer.strides, part.start * buffer.strides[0])

    def launch(self, kernel: Any, programs: int, /, *args: Any, **options: Any) -> None:
        """Grids have one axis, because the other two end at 65,535."""
        if programs > self.tuning.most_programs:
            raise kc.KernelUnavailable("the call needs more programs than one launch can hold")
        if programs:
            named = [options.pop(each.name) for each in kernel.params[len(args) :]]
            self.steps.append(Launch(kernel, programs, (*args, *named), options))

    def call(
        self, function: Callable[..., Any], *args: Any, shape: Sizes = (), dtype: torch.dtype = torch.float32
    ) -> Buffer:
        """It gets whole tensors, not views. If a kernel reads its result, that must be new and contiguous."""
        result = Buffer(f"_made{len(self.steps)}", shape, dense_strides(shape), dtype)
        self.steps.append(TorchCall(function, args, result))
        return result


def _strided(tensor: torch.Tensor, shape: Sizes, strides: Sizes, offset: int) -> torch.Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


def drafted(launcher: Callable[..., Any], target: Target, given: dict[str, Any], like: Draft | None = None) -> Draft:
    draft = Draft(target, like)
    # Kernels read four bytes of codes at once, and a view into a larger buffer may start anywhere.
    copies = {
        name: replace(each, codes=draft.call(torch.clone, each.codes, shape=each.codes.shape, dtype=torch.uint8))
        for name, each in given.items()
        if type(each) is Codes and each.codes.misalignment % 4
    }
    draft.result = launcher(draft, **given | copies)
    return draft
