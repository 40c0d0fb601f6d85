"""Random values to check kernels on, since dummy inputs of zeros and fresh weights of ones hide faults."""

from collections.abc import Iterator

import torch

from ..._ops.arguments import Arguments, map_tensors, tensors
from ..memory import copy_with_layout


def random_inputs(sample: Arguments) -> Iterator[Arguments]:
    """The sample with random values in its first tensor and every bland one; then, as a second best, in the first."""
    given = [each for _, each in tensors(sample)]
    first = {id(each) for each in given[:1] if each.is_floating_point()}
    if bland := {id(each) for each in given[1:] if each.is_floating_point() and _is_bland(each)}:
        yield _with_random(sample, first | bland)
    if first:
        yield _with_random(sample, first)


def _is_bland(tensor: torch.Tensor) -> bool:
    """All of one value, or spoilt by NaN."""
    if not tensor.numel():
        return False
    low, high = tensor.detach().float().aminmax()
    return not low < high


def _with_random(arguments: Arguments, ids: set[int]) -> Arguments:
    generator = torch.Generator().manual_seed(0)

    def changed(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in ids:
            return tensor
        copy = copy_with_layout(tensor)
        own = copy.detach()[tuple(slice(None if step else 1) for step in copy.stride())]  # it may be expanded
        own.copy_(torch.randn(own.shape, generator=generator, device="cpu"))
        return copy

    return map_tensors(arguments, changed, packed=False)
