"""The `backend=` argument: its forms, and the check that what it names can run."""

from collections.abc import Sequence

from .._errors import BackendError, bad_argument, kind_of
from .._plugins.records import RESERVED, backend_of, canonical
from .._plugins.registry import plugins
from .process import enabled_plugins, shut_out, unknown_name

Backends = str | Sequence[str] | None


def backend_names(backend: object, of: str) -> tuple[str, ...] | None:
    if backend is None:
        return None
    names = (backend,) if isinstance(backend, str) else backend
    if not isinstance(names, (list, tuple)) or not names or not all(isinstance(name, str) for name in names):
        raise bad_argument("backend", kind_of(backend), "a backend's name, or a list of one or more", of=of)
    return tuple([canonical(name) for name in names])


def check_backends(names: tuple[str, ...], *, assumed: bool = False) -> None:
    """Raise `BackendError` for a name that is unknown or, unless the hardware is assumed, cannot run here."""
    for name in names:
        problem = unknown_name(name) or _cannot_run(backend_of(name), assumed)
        if problem:
            working = [plugin.name for plugin in enabled_plugins() if not plugin.unavailable()]
            raise BackendError(f"{problem} Backends that would work: {', '.join(working) or 'none'}.")


def _cannot_run(name: str, assumed: bool) -> str | None:
    if name in RESERVED:
        return None
    plugin = plugins().get(name)
    if plugin is None:
        return f"backend '{name}' is not installed: install kernel-core-{name.replace('_', '-')}."
    if shut_out(name):  # a scope may let it in again; if none does, that is the candidate's reason
        return None
    plugin.backend()
    reason = plugin.broken if assumed else plugin.unavailable()
    return f"backend '{name}' is unavailable: {reason.rstrip('.')}." if reason else None
