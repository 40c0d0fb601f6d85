"""One plugin, loaded late and kept from harming the others."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import pluggy
import torch

from .. import _cache
from .._errors import PluginWarning, kind_of, place_of
from .._ops.op import OPS, Op
from .._specs import Device
from . import hooks
from .mistakes import misspelt_op, unmarked_hook
from .records import PLUGIN_API_VERSION, Answer, Backend, Kernel, canonical
from .registration import Registered, register_kernels

# Guards discovery and every hook but accepts_inputs. A fork waits for it, so no child inherits half a plugin.
lock = threading.RLock()


def _renew_lock() -> None:
    lock._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_renew_lock)


class _Unfit(Exception):
    """The plugin broke the protocol; the message needs no exception name in front."""


def _as_kernels(answer: object) -> Iterable[Kernel]:
    if isinstance(answer, Kernel):
        return [answer]
    if isinstance(answer, (str, Mapping)) or not isinstance(answer, Iterable):
        raise _Unfit(f"kernel_for_op must return a Kernel, a list of them or None, and it gave {kind_of(answer)}")
    return answer


class Plugin:
    """`name` is None for an in-process plugin, which is named by its backend."""

    def __init__(
        self,
        name: str | None,
        load: Callable[[], object],
        version: Callable[[], str | None],
        importing: Callable[[], bool] = lambda: False,
    ) -> None:
        self.name = name or ""
        self.source: object = None
        self.broken: str | None = None
        self._load = load
        self._version = version
        self._importing = importing
        self._backend: Backend | None = None
        self._unavailable: list[str | None] = []  # empty until asked
        self._kernels: dict[Op, tuple[Registered, ...]] = {}
        self._ops: set[str] = set()
        self._listed_ops: set[str] = set()
        self._running: set[object] = set()
        self._reentered = False
        # A manager of its own: hooks are only ever asked of one plugin, and one's failure must not stop another's.
        self._manager = pluggy.PluginManager(hooks.PROJECT)

    @property
    def version(self) -> str | None:
        return (self._backend and self._backend.version) or self._version()

    def backend(self) -> Backend | None:
        """Imports the plugin. None if it broke before it named its backend, or is still being imported."""
        with lock:
            if self._backend is None and self.broken is None and not self._is_running("load"):
                with self._contained("load", "failed to load"):
                    self._start()
            return self._backend

    def _start(self) -> None:
        before = set(OPS)
        try:
            self.source = self._load()
        except (ImportError, AttributeError):
            if not self._importing():
                raise
        finally:
            self._ops = OPS.keys() - before
        if self._importing():
            # The program is importing the plugin itself, and its hooks may not exist yet. Ask again on the next call.
            _cache.forget()
            return
        self._manager = pluggy.PluginManager(hooks.PROJECT)  # an interrupted start may have left one half filled
        self._manager.add_hookspecs(hooks)
        self._manager.register(self.source)
        self._manager.check_pending()
        if mistake := unmarked_hook(self.source, self._manager):
            raise _Unfit(mistake)
        backend = self._manager.hook.provides_backend()
        if not isinstance(backend, Backend):
            raise _Unfit(f"a @hookimpl provides_backend() must return a Backend, and it gave {kind_of(backend)}")
        if self.name and canonical(backend.name) != canonical(self.name):
            raise _Unfit(f"its entry point is named '{self.name}' but its backend '{backend.name}'")
        self.name, self._backend = backend.name, backend
        if backend.api_version > PLUGIN_API_VERSION:
            raise _Unfit(
                f"it needs plugin API version {backend.api_version}, and this kernel-core has version "
                f"{PLUGIN_API_VERSION}; upgrade kernel-core"
            )

    def unavailable(self) -> str | None:
        """Why the backend cannot run here. Asking may touch a driver."""
        with lock:
            backend = self.backend()
            if backend is not None and not self.broken and not self._unavailable and not self._is_running("ask"):
                with self._contained("ask", "failed to say whether it is available"):
                    reason = backend.unavailable() if callable(backend.unavailable) else backend.unavailable
                    self._unavailable = [str(reason) if reason else None]
            return self.broken or next(iter(self._unavailable), None)

    def describe(self, device: torch.device) -> Device | None:
        """The backend's own description of a device, if it has one."""
        with lock:
            backend = self.backend()
            if backend is not None and backend.describe_device and not self.broken and not self._is_running(device):
                with self._contained(device, f"failed to describe {device}"):
                    described = backend.describe_device(device)
                    if not isinstance(described, Device | None):
                        raise _Unfit(f"describe_device must return a Device, and it gave {kind_of(described)}")
                    return described
            return None

    def kernels(self, op: Op) -> tuple[Registered, ...]:
        with lock:
            if self.backend() and not self.broken and op not in self._kernels and not self._is_running(op):
                listed: list[Kernel] = []
                with self._contained(op, f"failed to list its kernels for {op.name}"):
                    answers = self._manager.hook.kernel_for_op(op=op)
                    listed += chain.from_iterable(map(_as_kernels, answers))
                    self._kernels[op] = register_kernels(op, self.name, listed)
                if not self.broken:
                    self._warn_of_misspelt_ops(listed)
            return () if self.broken else self._kernels.get(op, ())

    def _warn_of_misspelt_ops(self, listed: list[Kernel]) -> None:
        new = {kernel.op for kernel in listed} - self._listed_ops
        self._listed_ops |= new
        for mistake in filter(None, map(misspelt_op, sorted(new))):
            warnings.warn(f"kernel-core plugin '{self.name}' {mistake}", PluginWarning, stacklevel=2)

    def accepts(self, kernel: Kernel) -> Callable[..., Answer] | None:
        """The accepts_inputs hook for one kernel, to be called with `call=`; None if the plugin has no such hook."""
        hook = self._manager.hook.accepts_inputs
        return partial(hook, kernel=kernel) if hook.get_hookimpls() else None

    def _is_running(self, task: object) -> bool:
        """Whether the plugin has called back into the core from the very task that is wanted of it again."""
        self._reentered |= task in self._running
        return task in self._running

    @contextmanager
    def _contained(self, task: object, failure: str) -> Iterator[None]:
        self._running.add(task)
        try:
            yield
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, _Unfit) else f"{type(error).__name__}: {error}{place_of(error)}"
            self._break(f"{failure}: {cause}")
        finally:
            self._running.discard(task)
            if self._reentered:  # choices made meanwhile did not see this plugin
                self._reentered = False
                _cache.forget()

    def _break(self, cause: str) -> None:
        source: Any = self.source
        self.name = self.name or getattr(source, "__name__", type(source).__name__)
        self.broken = cause
        for name in self._ops:
            OPS.pop(name, None)
        _cache.forget()
        warnings.warn(f"kernel-core plugin '{self.name}' {cause}", PluginWarning, stacklevel=2)
