"""Earlier calls, of which a right kernel keeps nothing: with other values, and with another number of rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._measure.memory import copies_on_cpu
from .._ops.arguments import Arguments, map_tensors, tensors
from .._ops.op import Op
from .._selection.ranking import reference_kernel

_MANY_ROWS = 33


def other_values(op: Op, tensor: torch.Tensor) -> torch.Tensor:
    """Values that are as valid as these. The integers of an outsider's op may be offsets, and so stay."""
    if tensor.is_floating_point():
        return (tensor * torch.linspace(0.3, 0.9, tensor.numel(), device="cpu").view(tensor.shape)).to(tensor.dtype)
    return tensor if op.body else tensor.roll(1)


def with_other_rows(op: Op, arguments: Arguments) -> Arguments | None:
    """The call with one row, or with many if it has one, where the op allows that."""
    matrices = [each for _, each in tensors(arguments) if each.ndim > 1 and each.numel()]
    for changed in ([each for each in matrices if len(each) == len(matrices[0])], matrices[:1]):

        def resized(name: str, tensor: torch.Tensor, changed: list[torch.Tensor] = changed) -> torch.Tensor:
            if not any(tensor is each for each in changed):
                return tensor
            return torch.cat([tensor[:1]] * (_MANY_ROWS if len(tensor) == 1 else 1)).contiguous()

        if changed and is_valid(op, other := map_tensors(arguments, resized, packed=False)):
            return other
    return None


def is_valid(op: Op, arguments: Arguments) -> bool:
    """An outsider's op may have no checks but those of its body."""
    try:
        given = op.checked(copies_on_cpu(arguments))
        if op.check_data:
            op.check_data(given)
        if op.body:
            reference_kernel(op).kernel.fn(**given)
    except Exception:
        return False
    return True


def arrays_in(pack: Any, depth: int = 4) -> Iterator[Any]:
    """The tensors and arrays in a pack. An opaque one, such as oneDNN's, has no bytes that can be read."""
    if isinstance(pack, torch.Tensor):
        yield from [pack] * (pack.layout == torch.strided and not pack.is_quantized)
    elif isinstance(pack, np.ndarray | bytearray):
        yield pack
    elif depth and not callable(pack):
        fields = pack if isinstance(pack, dict) else getattr(pack, "__dict__", {})
        slots = [getattr(pack, name, None) for name in getattr(type(pack), "__slots__", ())]
        for each in pack if isinstance(pack, list | tuple) else [*fields.values(), *slots]:
            yield from arrays_in(each, depth - 1)


def bytes_of(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return np.asarray(array).tobytes()
