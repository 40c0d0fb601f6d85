"""Conformance in shards, several at a time, since most of its time goes to compiling or interpreting on one core."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import kernel_core as kc
from kernel_core.testing import Report, check

from . import cards
from .processes import Place, run_tasks

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SLOW = ("attention_block", "attention", "quantized_linear", "mlp_block", "cached_attention", "norm_qkv", "norm_linear")


def _declared_ops() -> tuple[str, ...]:
    """The slowest first, so that no core waits for a late one. The two plugins declare the same ops."""
    ops = [op for op in kc.ops.__all__ if cards.kernel_names("cuda", op)]
    return tuple(sorted(ops, key=lambda op: _SLOW.index(op) if op in _SLOW else len(_SLOW)))


OPS = _declared_ops()


@dataclass(frozen=True)
class Shard:
    op: str
    dtypes: tuple[torch.dtype, ...]
    quick: bool
    kernel: str = ""  # or all of the op's


Outcome = Report | str  # or why there is no report


def run_shards(
    place: Place, shards: Iterable[Shard], jobs: int, deadline: float, told: Callable[[Shard, Outcome], None]
) -> None:
    """Shards that have not ended by `deadline`, on `time.monotonic`, are stopped and never told of."""
    run_tasks(place, _work, shards, jobs, deadline, told)


def full_precision_products() -> None:
    torch.set_float32_matmul_precision("highest")  # some containers turn TF32 on


def _work(place: Place, shard: Shard) -> Iterator[Report]:
    os.environ["KERNEL_CORE_GPU_CHECK"] = "debug"  # a kernel that fails to build must fail, not decline
    torch.set_num_threads(1)
    full_precision_products()
    # On a GPU this process is the isolation. On the CPU the suite forks again, and adds guard pages.
    options: dict[str, Any] = dict(device=place.device, isolate=place.device is None, timeout=None)
    options["combinations"] = place.device is not None  # their long caches and many rows are too slow to interpret
    name = f"{place.name}/{shard.kernel}" if shard.kernel else place.name
    yield check(name, ops=shard.op, dtypes=shard.dtypes, quick=shard.quick, **options)
