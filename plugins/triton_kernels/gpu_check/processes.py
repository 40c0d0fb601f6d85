"""Work in processes of its own, so that a deadline can stop it, and a fault of the device ends with it."""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch

import kernel_core as kc

from . import cards, interpreter

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

_PROMOTED = "_timed"


@dataclass(frozen=True)
class Place:
    """A plugin on a real `device` or, with none, its configuration for architecture `name` in the interpreter."""

    name: str
    device: str | None = None

    @property
    def plugin(self) -> str:
        return self.name if self.device else cards.backend_of(self.name)

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.device or "cpu")

    @property
    def compiler(self) -> str:
        """For `torch.compile`. Beside the interpreter's times, generating code would be a waste."""
        return "inductor" if self.device else "eager"

    def kernels(self, op: str) -> list[str]:
        """Each once: an entry of `RUN_ON_HARDWARE` declares a kernel again, at a higher rank."""
        return [name for name in cards.kernel_names(self.plugin, op) if not name.endswith(_PROMOTED)]

    def promoted(self) -> list[str]:
        """The ids of those second declarations."""
        names = {name for op in kc.ops.__all__ for name in cards.kernel_names(self.plugin, op)}
        return [f"{self.name}/{name}" for name in sorted(names) if name.endswith(_PROMOTED)]

    def prepare(self) -> None:
        if self.device is None:
            torch.set_num_threads(1)  # on tiny sizes, more only spin
            interpreter.start()
            cards.register_on_the_cpu(self.name)
        else:
            torch.cuda.set_device(self.device)

    def call_as_users_do(self) -> None:
        """Through the check on first use, and with no other plugin to take a call."""
        os.environ["KERNEL_CORE_GPU_CHECK"] = "1"
        kc.configure(only=[self.name, "cpu_ref"], prefer=[], disable=[], strict=False, profile=False)


def run_tasks(
    place: Place,
    work: Callable[[Place, _Task], Iterable[_Result]],
    tasks: Iterable[_Task],
    jobs: int,
    deadline: float,
    told: Callable[[_Task, _Result | str], None],
) -> None:
    """Tells of each result that `work` yields, and of why it broke off. `deadline` is on `time.monotonic`."""
    context = multiprocessing.get_context("forkserver")  # a server that has imported torch, and touched no driver
    context.set_forkserver_preload([work.__module__])
    waiting, running = list(tasks), dict[Any, tuple[Any, _Task]]()
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < jobs:
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(place, work, waiting[0], theirs))
                process.start()
                theirs.close()
                running[ours] = process, waiting.pop(0)
            for ready in wait(list(running), max(0, deadline - time.monotonic())):
                assert isinstance(ready, Connection)
                process, task = running[ready]
                try:
                    result = ready.recv()
                except EOFError:
                    process.join()
                    told(task, f"its process ended with status {process.exitcode}")
                    result = None
                if result is None:
                    _stop(running.pop(ready)[0])
                else:
                    told(task, result)
    finally:
        for process, _ in running.values():
            _stop(process)


def _stop(process: Any) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # with its compilers
    process.kill()
    process.join()  # so that the card's memory is free for the next


def _serve(place: Place, work: Callable[[Place, Any], Iterable[Any]], task: Any, channel: Connection) -> None:
    os.setpgid(0, 0)
    try:
        place.prepare()
        for result in work(place, task):
            channel.send(result)
    except Exception:
        channel.send(traceback.format_exc())
    channel.send(None)
