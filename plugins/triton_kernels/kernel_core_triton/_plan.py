"""A draft and its binaries as one function of straight-line Python, kept for all calls of the same signature."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

import torch

import kernel_core as kc

from ._buffers import Buffer
from ._draft import Draft, TorchCall
from ._launch import ceil_div, current_device_and_stream

Plan = Callable[..., Any]  # of the call's own arguments
Plans = dict[Hashable, Plan]
Planner = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Plan, bool]]

_ALIGNMENT = 256  # of the buffers that share an allocation


def by_signature(planner: Planner, plans: Plans, most: int = 1024) -> Plan:
    """`planner` gives the plan for a call's arguments, and whether it may be kept."""
    signature_of = kc.signature_of

    def call(*args: Any, **kwargs: Any) -> Any:
        plan = plans.get(key := signature_of(args, kwargs))
        if plan is None:
            plan, lasts = planner(args, kwargs)
            if len(plans) >= most:  # a growing cache brings a new signature with each token
                plans.clear()
            if lasts and key is not None:
                plans[key] = plan
        return plan(*args, **kwargs)

    return call


def plan_for(draft: Draft, binaries: Sequence[Any], device: torch.device, parameters: Iterable[str]) -> Plan:
    """There is a binary for each launch. All tensors are on `device`."""
    constants: list[Any] = []

    def constant(value: Any) -> str:
        constants.append(value)
        return f"_{len(constants)}"

    def spelt(value: Any) -> str:
        if type(value) is tuple and any(_buffers_in(value)):
            return f"({''.join(f'{spelt(each)}, ' for each in value)})"
        return value.name if type(value) is Buffer else constant(value)

    def allocating(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> str:
        return f"{constant(partial(torch.empty_strided, shape, strides, dtype=dtype, device=device))}()"

    listed, lines = ", ".join(parameters), []
    if binaries:
        (current_device, current_stream), index = (
            map(constant, current_device_and_stream()),
            constant(device.index or 0),
        )
        lines += [
            f"if {current_device}() != {index}:",  # a binary belongs to one device's context
            f"    with {constant(_switched_to)}({index}): return _run({listed})",
            f"_stream = {current_stream}({index})",
        ]

    # A buffer that only kernels see needs no tensor of its own.
    calls = [step.arguments for step in draft.steps if type(step) is TorchCall]
    seen, addresses, size = {each.name for each in _buffers_in((draft.result, *calls))}, {}, 0
    for each in draft.buffers:
        if each.name in seen:
            lines.append(f"{each.name} = {allocating(each.shape, each.strides, each.dtype)}")
        else:
            addresses[each.name] = f"_base + {constant(size)}"
            size += ceil_div(each.numel() * each.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
    if addresses:
        lines.append(f"_base = (_scratch := {allocating((size,), (1,), torch.uint8)}).data_ptr()")

    remaining = iter(binaries)
    for step in draft.steps:
        if isinstance(step, TorchCall):
            lines.append(f"{step.result.name} = {constant(step.function)}({', '.join(map(spelt, step.arguments))})")
            continue
        binary = next(remaining)
        given = [f"*{constant((step.programs, 1, 1))}", "_stream"]
        # The three that are None are for the hooks of Triton's own profiler.
        arguments: Any = (binary.function, binary.packed_metadata, None, None, None, *step.arguments)
        for are_buffers, run in groupby(arguments, lambda each: type(each) is Buffer):
            if are_buffers:
                given += [addresses.get(each.name) or f"{each.name}.data_ptr()" for each in run]
            else:
                given.append(f"*{constant(tuple(run))}")
        lines.append(f"{constant(binary.run)}({', '.join(given)})")
    lines.append(f"return {spelt(draft.result)}")
    return _maker(len(constants), listed, "\n        ".join(lines))(*constants)


@lru_cache(maxsize=256)
def _maker(constants: int, parameters: str, body: str) -> Callable[..., Plan]:
    """Sizes are among the constants, so each step of a decoding finds its code here."""
    names = ", ".join(f"_{number + 1}" for number in range(constants))
    source = f"def make({names}):\n    def _run({parameters}):\n        {body}\n    return _run"
    made: dict[str, Any] = {}
    exec(compile(source, "<kernel_core_triton plan>", "exec"), made)
    return made["make"]  # type: ignore[no-any-return]


def _buffers_in(value: Any) -> Iterator[Buffer]:
    if type(value) is Buffer:
        yield value
    elif type(value) is tuple:
        for each in value:
            yield from _buffers_in(each)


def _switched_to(index: int) -> Any:
    return torch.cuda.device(index)
