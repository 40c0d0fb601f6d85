"""How time and memory grow at ten times the rows, the width or the context."""

import ctypes
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from . import cases
from .cases import Case
from .harness import race
from .measuring import nbytes, ours


@dataclass(frozen=True)
class Pair:
    axis: str
    small: Case
    large: Case


@dataclass(frozen=True)
class Growth:
    op: str
    axis: str
    shape: str  # the smaller
    work: float  # how many times more the larger case has
    time: float
    extra_bytes: list[int] | None  # the peak beyond the outputs, for the smaller and the larger; known only on Linux
    nbytes: int  # of the larger case's inputs and outputs


def _pairs() -> Iterator[Pair]:
    def grown(build: Callable[..., Case], sizes: tuple[int, ...], **axes: int) -> Iterator[Pair]:
        for axis, position in axes.items():
            larger = [size * 10 if index == position else size for index, size in enumerate(sizes)]
            # Cold, or the smaller case alone would have its inputs in cache.
            yield Pair(axis, *(replace(build(*each, torch.float32), cold=True) for each in (sizes, larger)))

    for op in cases.ROW_WISE:
        build = partial(cases.rope, heads=32) if op == "rope" else partial(cases.row_wise, op)
        yield from grown(build, (64, 128 if op == "rope" else 4096), rows=0, width=1)
    yield from grown(partial(cases.attention, 1), (1024,), context=0)
    yield from grown(lambda tokens, dtype: cases.attention(tokens, tokens, dtype, 4, 2, 64), (256,), prompt=0)
    for product in (cases.linear, cases.quantized_matmul, partial(cases.quantized_linear, bits=4, quantize_input=True)):
        yield from grown(product, (64, 1024, 1024), rows=0, width=1)


PAIRS = list(_pairs())


def measure_growth(pair: Pair, *, rounds: int) -> Growth:
    torch.manual_seed(0)
    inputs = {"small": pair.small.inputs(), "large": pair.large.inputs()}
    contestants = {"small": ours(pair.small, inputs["small"]), "large": ours(pair.large, inputs["large"])}
    seconds = race(contestants, rounds)
    work = pair.large.multiply_adds / pair.small.multiply_adds if pair.small.multiply_adds else 10
    measurable = Path("/proc/self/clear_refs").exists() and hasattr(ctypes.CDLL(None), "malloc_trim")
    extra = [_extra_bytes(each.run) for each in contestants.values()] if measurable else None
    total = nbytes(inputs["large"]) + nbytes(contestants["large"].run())
    growth = seconds["large"] / seconds["small"]
    return Growth(pair.small.op, pair.axis, pair.small.shape, round(work, 1), round(growth, 2), extra, total)


def _extra_bytes(run: Callable[[], object]) -> int:
    """From the process's peak of resident memory, since torch does not see what a native kernel allocates."""

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages that are still resident
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    result = run()
    return max(0, peak() - before - nbytes(result))
