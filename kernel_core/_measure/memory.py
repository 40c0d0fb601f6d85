"""Where tensors lie, and copies of them that kernels cannot tell from the originals."""

import torch

from .._frozen import values_of
from .._ops.arguments import Arguments, map_items, map_tensors
from .._quantized import QuantizedWeight
from .._specs import MAX_ALIGNMENT
from .._torch import span


def end_of(tensor: torch.Tensor) -> int:
    """The byte of its storage that follows the last element of a tensor that has some."""
    return (int(tensor.storage_offset()) + span(tensor.shape, tensor.stride())) * tensor.itemsize


def same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Equal, where NaN equals NaN."""
    if one.equal(other):
        return True
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the two tensors' storages share bytes."""
    if not one.numel() or not other.numel():
        return False
    a, b = one.untyped_storage(), other.untyped_storage()
    return a.data_ptr() < b.data_ptr() + b.nbytes() and b.data_ptr() < a.data_ptr() + a.nbytes()


def copy_with_layout(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment. The gaps of a view into a large buffer are never touched."""
    source, shape, strides = tensor.detach(), tensor.shape, tensor.stride()
    length = span(shape, strides)
    offset = source.data_ptr() % MAX_ALIGNMENT // source.itemsize
    memory = torch.empty(offset + length, dtype=source.dtype, device=source.device, pin_memory=source.is_pinned())
    copy = memory.as_strided(shape, strides, offset)
    if 0 in strides:  # torch refuses to write to an expanded tensor
        memory[offset:] = source.as_strided((length,), (1,))
    else:
        copy.copy_(source)
    return copy.requires_grad_(tensor.requires_grad)


def copies_with_layout(arguments: Arguments) -> Arguments:
    return map_tensors(arguments, lambda _, tensor: copy_with_layout(tensor), packed=True)


def copies_on_cpu(arguments: Arguments, *, widen: bool = False) -> Arguments:
    """Detached from the originals, and not frozen; floating ones in float64 if `widen`."""

    def copy(name: str, item: object) -> object:
        item = values_of(item)
        if isinstance(item, torch.Tensor):
            dtype = torch.float64 if widen and item.is_floating_point() else item.dtype
            return item.detach().to("cpu", dtype, copy=True)
        return item.to("cpu") if isinstance(item, QuantizedWeight) else item

    return map_items(arguments, copy)


def spread(tensor: torch.Tensor, *, last: bool = True) -> torch.Tensor:
    """The same values at an offset, with gaps between rows and, if `last`, between neighbours in a row."""
    strides, step = [], 2 if last else 1
    for size in reversed(tensor.shape):
        strides.append(step)
        step = step * max(size, 1) + 3
    gap = torch.nan if tensor.is_floating_point() else 1
    memory = torch.full((step + 1,), gap, dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(tensor.shape, strides[::-1], 1).copy_(tensor)
