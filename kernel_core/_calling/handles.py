"""Gradients in compiled code. Its graph holds two opaque ops, and a handle that passes from one to the other.

The forward op makes the call as eager code would, with autograd on, and the handle owns that small graph. So any
kernel may run, and save what it likes, with no new compilation.

A compiler reuses the memory of an op's inputs and outputs once it sees no more use of them. So the small graph keeps
none of it: the backward op is given the inputs again, and whatever else lies there is copied.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from .. import _torch
from .._errors import KernelCoreError
from .._frozen import is_frozen
from .._ops.arguments import as_outputs, map_tensors

# While a forward op runs: the ids of the storages that the compiler may reuse.
_lent: ContextVar[frozenset[int] | None] = ContextVar("kernel_core.lent", default=None)
_numbers = itertools.count(1)


@dataclass(slots=True)
class _Saved:
    """A tensor that autograd saved, or where it lies within an input."""

    tensor: Tensor | None
    version: int | None  # None once the tensor has been written to
    view: tuple[int, Any, Any, int] | None = None  # the input's index, then shape, strides, and offset from its start


@dataclass(frozen=True)
class _Graph:
    starts: list[GradientEdge]
    ends: list[GradientEdge | None]
    saved: list[_Saved]


_graphs: dict[int, _Graph] = {}


def record(
    run: Callable[[list[Tensor]], list[Tensor]], inputs: Sequence[Tensor], needs: Sequence[bool]
) -> tuple[list[Tensor], Tensor]:
    """The outputs of `run(inputs)`, detached, and the handle for `gradients`."""
    saved: list[_Saved] = []

    def pack(tensor: Tensor) -> _Saved:
        saved.append(_Saved(tensor.detach(), _torch.version_of(tensor)))
        return saved[-1]

    # Parameters and frozen weights are a graph's own inputs, which last.
    passing = [each for each in inputs if not isinstance(each, torch.nn.Parameter) and not is_frozen(each)]
    token = _lent.set(lent := frozenset(id(each.untyped_storage()) for each in passing))
    try:
        with _torch.above_autograd(), torch.enable_grad(), saved_tensors_hooks(pack, _unpack):
            own = [
                each.detach().requires_grad_(need) if need or each.requires_grad else each
                for each, need in zip(inputs, needs, strict=True)
            ]
            outputs = run(own)
            leaves = list(itertools.compress(own, needs))
            starts = [get_gradient_edge(each) for each in leaves]
            ends = [get_gradient_edge(each) if each.requires_grad else None for each in outputs]
            outputs = [each.detach() for each in outputs]
            for leaf in leaves:  # which the graph would keep, with its memory
                if id(leaf.untyped_storage()) in lent:
                    leaf.data = leaf.new_empty(0)
    finally:
        _lent.reset(token)
    reused = {id(each.untyped_storage()) for each in (*passing, *outputs)}
    for each in saved:
        _detach_from(each, inputs, reused)
    number, kept = next(_numbers), saved.copy()
    saved.clear()  # the graph holds `pack`
    handle = torch.tensor([number], device="cpu")
    _graphs[number] = _Graph(starts, ends, kept)
    weakref.finalize(handle.untyped_storage(), _graphs.pop, number)
    return outputs, handle


def _unpack(saved: _Saved) -> Tensor:
    if saved.version is None:  # under saved-tensor hooks, torch does not look
        raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
    assert saved.tensor is not None
    return saved.tensor


def _detach_from(saved: _Saved, inputs: Sequence[Tensor], reused: set[int]) -> None:
    tensor = _unpack(saved)
    saved.version = saved.version if saved.version == _torch.version_of(tensor) else None
    if tensor.layout != torch.strided or _torch.not_plain_memory(tensor) or id(tensor.untyped_storage()) not in reused:
        return
    for index, each in enumerate(inputs):
        if each.untyped_storage() is tensor.untyped_storage() and each.dtype == tensor.dtype:
            offset, length = (
                int(tensor.storage_offset() - each.storage_offset()),
                _torch.span(each.shape, each.stride()),
            )
            same = (offset, tensor.shape, tensor.stride()) == (0, each.shape, each.stride())
            within = length == each.numel() and 0 <= offset <= length - _torch.span(tensor.shape, tensor.stride())
            if same or within:
                saved.tensor, saved.view = None, (index, tensor.shape, tensor.stride(), offset)
                return
    saved.tensor = tensor.clone()


def gradients(
    handle: Tensor, grads: Sequence[Tensor | None], inputs: Sequence[Tensor], needs: Sequence[bool]
) -> list[Tensor]:
    """For each input that `needs` marks, in contiguous memory of its own."""
    graph = _graphs.get(int(handle))
    if graph is None:
        raise KernelCoreError(
            "a kernel's saved tensors are gone, since a saved-tensor hook around this compiled code copied the handle "
            "that owned them. Keep saved tensors of one int64 element as they are, or do not compile this part."
        )
    views, kept = [each for each in graph.saved if each.view], [each.tensor for each in graph.saved if not each.view]
    for saved in views:
        index, shape, strides, offset = saved.view  # type: ignore[misc]
        saved.tensor = inputs[index].detach().as_strided(shape, strides, inputs[index].storage_offset() + offset)
    pairs = [(end, grad) for end, grad in zip(graph.ends, grads, strict=True) if end is not None and grad is not None]
    try:
        with _torch.above_autograd():
            ends, given = [end for end, _ in pairs], [grad.detach() for _, grad in pairs]
            found = (
                torch.autograd.grad(ends, graph.starts, given, retain_graph=True, allow_unused=True)
                if pairs
                else [None] * len(graph.starts)
            )
    finally:
        for saved in views:
            saved.tensor = None
    wanted = zip(found, itertools.compress(inputs, needs), strict=True)
    others = [*given, *inputs, *(each for each in kept if each is not None and each.layout == torch.strided)]
    return own_memory([like.new_zeros(like.shape) if each is None else each for each, like in wanted], others)


def own_memory(outputs: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """As a compiler expects an op's outputs: contiguous from the start of a storage that nothing else uses."""
    seen, result = [each.untyped_storage() for each in others], []
    for output in outputs:
        shared = any(output.untyped_storage() is storage for storage in seen)
        if shared or output.storage_offset() or not output.is_contiguous() or output.is_neg() or output.is_conj():
            output = output.clone(memory_format=torch.contiguous_format)
        seen.append(output.untyped_storage())
        result.append(output)
    return result


def on_copies_if_compiled(fn: Callable[..., Any], /, **arguments: Any) -> Any:
    """For code with an `autograd.Function` of its own, which may keep tensors on `ctx`, where no hook sees them."""
    lent = _lent.get()
    if lent is None:
        return fn(**arguments)
    result = fn(
        **map_tensors(
            arguments, lambda _, each: each.clone() if id(each.untyped_storage()) in lent else each, packed=False
        )
    )
    copies = [each.clone() for each in as_outputs(result)]
    return tuple(copies) if isinstance(result, tuple) else next(iter(copies), None)
