"""Starting a worker, hearing its events, and telling how it ended."""

import json
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import torch

from .. import _torch
from ._worker import Job, serve

# Not multiprocessing's spawn, which runs the caller's main script again.
_BOOTSTRAP = """
import os, pickle, sys
channel = os.dup(1)
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
from kernel_core.testing._worker import serve
serve(pickle.load(sys.stdin.buffer), channel)
"""
_OUTPUT_LINES = 12


def may_fork() -> bool:
    """A GPU's driver does not survive a fork, nor do autograd's threads or macOS's system libraries."""
    driver = torch.cuda.is_initialized() or torch.xpu.is_initialized()
    return sys.platform == "linux" and not driver and not _torch.autograd_has_threads()


class Worker:
    """A new interpreter or, with `fork`, a copy of this one, which has the plugins that exist only here."""

    def __init__(self, job: Job, *, fork: bool) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `stop`
        self._events: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._kill: Callable[[], None]
        self._wait: Callable[[], int]
        stream = self._fork(job) if fork else self._spawn(job)
        threading.Thread(target=self._listen, args=(stream,), daemon=True).start()

    def _spawn(self, job: Job) -> IO[bytes]:
        command = [sys.executable, "-P", "-c", _BOOTSTRAP]
        # On a busy machine, a thread that spins takes the core from the one that it waits for.
        variables = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._output, env=variables
        )
        assert process.stdin is not None
        assert process.stdout is not None
        self._kill, self._wait = process.kill, process.wait
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(pickle.dumps(sys.path) + pickle.dumps(job))
        return process.stdout

    def _fork(self, job: Job) -> IO[bytes]:
        reading, writing = os.pipe()
        outcome: list[int | OSError] = []

        def fork() -> None:
            try:
                outcome.append(os.fork())
            except OSError as error:
                outcome.append(error)
            if outcome == [0]:
                os.close(reading)
                os.dup2(self._output.fileno(), 2)
                serve(job, writing)

        # OpenMP keeps a team for each thread that has used it, and a child would wait for ever for its parent's team.
        # A new thread has none, so its child starts one of its own, and threaded kernels run threaded.
        if sys.version_info >= (3, 12):  # for this module alone; `catch_warnings` would undo other threads' filters
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning, re.escape(__name__))
        thread = threading.Thread(target=fork)
        thread.start()
        thread.join()
        os.close(writing)
        (pid,) = outcome
        if isinstance(pid, OSError):
            os.close(reading)
            raise pid
        self._kill = lambda: os.kill(pid, signal.SIGKILL)
        self._wait = lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return open(reading, "rb")

    def _listen(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                if line.startswith(b'["'):
                    with suppress(ValueError):  # a crash may cut the last line short
                        self._events.put(json.loads(line))
        self._events.put(None)

    def next_event(self, timeout: float | None) -> list[Any] | None:
        """None once the worker has ended; `TimeoutError` if it stays silent."""
        try:
            return self._events.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError from None

    def stop(self) -> tuple[str, str]:
        """End the worker if it still runs. Gives how it ended, and the last lines that it printed."""
        self._kill()
        status = self._wait()
        with self._output:
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 20_000))
            lines = self._output.read().decode(errors="replace").splitlines()
        ours = os.path.dirname(os.path.dirname(__file__)) + os.sep
        lines = [line for line in lines if line.strip() and ours not in line and not line.startswith("Extension mod")]
        # Python's stack ends with the frames of whoever started the worker; the kernel's own come first.
        first = next((n for n, line in enumerate(lines) if line.startswith("Fatal Python error")), None)
        lines = lines[-_OUTPUT_LINES:] if first is None else lines[max(0, first - _OUTPUT_LINES) : first + 4]
        how = f"exit status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
        return how, "\n".join(lines)
