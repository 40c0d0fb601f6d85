"""Memory that shows what a kernel did to it: poisoned bands around every tensor, and on the CPU unmapped pages."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .._frozen import FrozenWeight
from .._measure.memory import end_of, overlap
from .._measure.trial import Copies
from .._ops.arguments import Arguments, map_tensors, tensors
from .._specs import MAX_ALIGNMENT

_BAND = 4096  # bytes
# Mapping and first touching a region costs more than most cases do, so small ones are used again. By size in bytes.
_SPARE_REGIONS: dict[int, list[mmap.mmap]] = {}
_LARGEST_SPARE = 256 * 1024
_EMPTY = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty, torch.Tensor.new_empty_strided}
_FILLED = {
    *(torch.zeros, torch.zeros_like, torch.Tensor.new_zeros),
    *(torch.ones, torch.ones_like, torch.Tensor.new_ones),
    *(torch.full, torch.full_like, torch.Tensor.new_full),
}


@dataclass(frozen=True)
class Placement:
    """Where one run's tensors lie.

    A roomy run has wide bands of NaN on both sides. A `tight` one has bands of a huge finite number, which a `max`
    cannot swallow, and each input ends as close to an unmapped page as its alignment allows.
    """

    device: torch.device
    fenced: bool  # an unmapped page ends the process, so only a worker may have them
    alignment: int | None
    tight: bool = False

    @property
    def poison(self) -> int:
        return 0x7B if self.tight else 0xFF


@cache
def _mprotect() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None, use_errno=True).mprotect
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def _between_fences(size: int) -> torch.Tensor:
    """`size` bytes that end at a page which cannot be read or written; another lies less than a page before them."""
    page = mmap.PAGESIZE
    inner = size + -size % page
    spare = _SPARE_REGIONS.setdefault(inner, [])
    if spare:
        region = spare.pop()
    else:
        region = mmap.mmap(-1, inner + 2 * page, flags=mmap.MAP_PRIVATE)
        address = np.frombuffer(region, np.uint8).ctypes.data
        for fence in (0, page + inner):
            if _mprotect()(address + fence, page, 0):
                raise OSError(ctypes.get_errno(), "mprotect could not make a guard page")
    array = np.frombuffer(region, np.uint8, size, page + inner - size)
    if inner <= _LARGEST_SPARE:
        weakref.finalize(array, spare.append, region)  # the array lives as long as any tensor in it
    return torch.from_numpy(array)


class _Block:
    """A storage of `size` poisoned bytes, with poisoned bands beside it, in which byte `at` is aligned."""

    def __init__(self, size: int, placement: Placement, alignment: int, at: int = 0, band: int = _BAND) -> None:
        after = band + (at - size) % alignment
        total = _BAND + size + after
        total += -total % MAX_ALIGNMENT
        if placement.fenced and placement.device.type == "cpu" and os.name == "posix":
            self._whole = _between_fences(total)
        else:
            self._whole = torch.empty(total, dtype=torch.uint8, device=placement.device)
        self._whole.fill_(placement.poison)
        self._poison, self._start, self._end = placement.poison, total - after - size, total - after
        # A storage of its own keeps the tensors' offsets, and their storage's size, what they would be unguarded.
        self._storage = self._whole.untyped_storage()[self._start : self._end]

    @property
    def bytes(self) -> torch.Tensor:
        return self._whole[self._start : self._end]

    def view(self, like: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty(0, dtype=like.dtype, device=self._whole.device)
        return tensor.set_(self._storage, like.storage_offset(), like.shape, like.stride())

    def trespass(self) -> str | None:
        whole = self._whole.cpu().numpy()
        before, after = whole[: self._start], whole[self._end :]
        if len(hit := (after != self._poison).nonzero()[0]):
            return f"up to {hit[-1] + 1} bytes past the end"
        if len(hit := (before != self._poison).nonzero()[0]):
            return f"up to {len(before) - hit[0]} bytes before the start"
        return None


def _bytes_of(tensor: torch.Tensor, size: int) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())[:size]


class Guarded(Copies):
    """Copies of CPU arguments in guarded memory, with the same strides, offsets and sharing of storage."""

    def __init__(self, originals: Arguments, placement: Placement) -> None:
        sharing: dict[int, list[tuple[str, torch.Tensor]]] = {}
        for name, tensor in tensors(originals, packed=True):
            if tensor.numel():
                sharing.setdefault(tensor.untyped_storage().data_ptr(), []).append((name, tensor))
        self._blocks: dict[int, tuple[_Block, torch.Tensor, list[tuple[str, torch.Tensor]]]] = {}
        for address, users in sharing.items():
            name, first = users[0]
            size = max(end_of(tensor) for _, tensor in users)
            # A quantized weight is always as `quantize` allocated it.
            loose = placement.tight and isinstance(originals[name], (torch.Tensor, tuple))
            alignment = max(placement.alignment or 1, *(each.itemsize for _, each in users)) if loose else MAX_ALIGNMENT
            at = int(first.storage_offset()) * first.itemsize if placement.alignment else 0
            block = _Block(size, placement, alignment, at, 0 if placement.tight and placement.fenced else _BAND)
            original = _bytes_of(first, size)
            block.bytes.copy_(original)
            self._blocks[address] = block, original, users

        self._originals, self._device, self.allocations = originals, placement.device, GuardedAllocations(placement)
        self.arguments = map_tensors(originals, self._placed, packed=True)
        self._layouts = self._current_layouts()

    def _placed(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.numel():
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self._device)
        return self._blocks[tensor.untyped_storage().data_ptr()][0].view(tensor)

    @contextmanager
    def holding(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        """For a while the memory has other values. As with a write through NumPy, no version counter tells of that.

        A frozen weight cannot change, so afterwards a new one lies where the other did.
        """
        for block, _, users in self._blocks.values():
            for _, tensor in users:
                own = tuple(slice(None if step else 1) for step in tensor.stride())  # it may be expanded
                block.view(tensor)[own] = change(tensor[own]).to(self._device)
        yield
        for block, original, _ in self._blocks.values():
            block.bytes.copy_(original)
        frozen = {name: each for name, each in self._originals.items() if isinstance(each, FrozenWeight)}
        self.arguments |= map_tensors(frozen, self._placed, packed=True)

    def _current_layouts(self) -> list[tuple[str, object]]:
        listed = tensors(self.arguments)
        return [(name, (each.shape, each.stride(), each.data_ptr())) for name, each in listed]

    def damage(self, mutable: Collection[str] = (), outputs: Sequence[object] = ()) -> str | None:
        """What has changed, other than the elements of the `mutable` arguments."""
        if beside_allocations := self.allocations.damage(outputs):
            return beside_allocations
        for (name, before), (_, after) in zip(self._layouts, self._current_layouts(), strict=True):
            if before != after:
                return f"it changed the shape, strides or storage of '{name}'"
        for block, original, users in self._blocks.values():
            if where := block.trespass():
                return f"it wrote {where} of '{users[0][0]}'"
            current = block.bytes.cpu()
            if np.array_equal(current.numpy(), original.numpy()):
                continue
            changed = current != original
            for name, tensor in users:
                if name in mutable:
                    _element_bytes(changed, tensor).fill_(False)
            for name, tensor in users:
                if len(places := _element_bytes(changed, tensor).any(-1).nonzero()):
                    return f"it wrote to '{name}': {len(places)} elements changed, the first at {places[0].tolist()}"
            if changed.any():
                return f"it wrote outside '{users[0][0]}', to other elements of the storage that it is a view of"
        return None


def _element_bytes(flags: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Of one flag for each byte of the tensor's storage, those of its elements: [*shape, itemsize]."""
    size = tensor.itemsize
    strides = [stride * size for stride in tensor.stride()]
    return flags.as_strided((*tensor.shape, size), (*strides, 1), int(tensor.storage_offset()) * size)


class GuardedAllocations(TorchFunctionMode):
    """Puts what `torch.empty` and its kin allocate between bands, and poisons what they leave uninitialised.

    A function mode, since under a dispatch mode the dispatcher gives every call to the reference.
    """

    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self._placement = placement
        self._blocks: list[tuple[_Block, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling() or not (func in _EMPTY or func in _FILLED):
            return made
        plain = type(made) is torch.Tensor and made.layout == torch.strided and not made.requires_grad
        if torch.compiler.is_compiling() or not plain or made.device != self._placement.device or not made.numel():
            return made
        if kwargs and (kwargs.get("out") is not None or kwargs.get("pin_memory")):
            return made
        block = _Block(end_of(made), self._placement, MAX_ALIGNMENT)
        guarded = block.view(made)
        self._blocks.append((block, guarded.detach()))  # the kernel may change the shape of its own
        return guarded if func in _EMPTY else guarded.copy_(made)

    def damage(self, outputs: Sequence[object] = ()) -> str | None:
        for block, tensor in self._blocks:
            if where := block.trespass():
                returned = (
                    f"output {index}"
                    for index, output in enumerate(outputs)
                    if isinstance(output, torch.Tensor) and overlap(output, tensor)
                )
                return f"it wrote {where} of {next(returned, f'a tensor of shape {list(tensor.shape)} that it made')}"
        return None
