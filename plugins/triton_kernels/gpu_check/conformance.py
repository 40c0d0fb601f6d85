"""Conformance in shards, several at a time, since most of its time goes to compiling or interpreting on one core."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from kernel_core.testing import Report, check

from . import cards, interpreter

# The slowest first, so that no core waits for a late one.
OPS = (
    *("attention", "quantized_linear", "rope", "layer_norm", "add_rms_norm", "rms_norm", "quantized_matmul"),
    *("softmax", "cross_entropy", "gated_activation", "linear"),
)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Shard:
    op: str
    dtypes: tuple[torch.dtype, ...]
    quick: bool
    kernel: str = ""  # or all of the op's


@dataclass(frozen=True)
class Place:
    """A plugin on a real `device` or, with none, its configuration for architecture `name` in the interpreter."""

    name: str
    device: str | None = None

    def prepare(self) -> None:
        if self.device is None:
            interpreter.start()
            cards.register_on_the_cpu(self.name)
        else:
            torch.cuda.set_device(self.device)


Outcome = Report | str  # or why there is no report


def run_shards(
    place: Place, shards: Iterable[Shard], jobs: int, deadline: float, told: Callable[[Shard, Outcome], None]
) -> None:
    """Shards that have not ended by `deadline`, on `time.monotonic`, are stopped and never told of."""
    context = multiprocessing.get_context("forkserver")  # a server that has imported torch, and touched no driver
    context.set_forkserver_preload([__name__])
    waiting, running = list(shards), dict[Any, tuple[Any, Shard]]()
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < jobs:
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(place, waiting[0], theirs))
                process.start()
                theirs.close()
                running[ours] = process, waiting.pop(0)
            for ready in wait(list(running), max(0, deadline - time.monotonic())):
                assert isinstance(ready, Connection)
                process, shard = running.pop(ready)
                try:
                    outcome = ready.recv()
                except EOFError:
                    process.join()
                    outcome = f"its process ended with status {process.exitcode}"
                told(shard, outcome)
    finally:
        for process, _ in running.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its compilers
            process.kill()


def full_precision_products() -> None:
    """`linear` follows torch's settings, which by default let cuBLAS add the parts of a split sum in 16 bits."""
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.set_float32_matmul_precision("highest")  # some containers turn TF32 on


def _work(place: Place, shard: Shard, channel: Connection) -> None:
    os.setpgid(0, 0)
    os.environ["KERNEL_CORE_GPU_CHECK"] = "debug"  # a kernel that fails to build must fail, not decline
    torch.set_num_threads(1)
    place.prepare()
    full_precision_products()
    # On a GPU this process is the isolation. On the CPU the suite forks again, and adds guard pages.
    options: dict[str, Any] = dict(device=place.device, isolate=place.device is None, timeout=None)
    options["combinations"] = place.device is not None  # their long caches and many rows are too slow to interpret
    name = f"{place.name}/{shard.kernel}" if shard.kernel else place.name
    channel.send(check(name, ops=shard.op, dtypes=shard.dtypes, quick=shard.quick, **options))
