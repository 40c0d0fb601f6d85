"""The process's plugins: the installed ones, and those registered in-process."""

import warnings
from collections.abc import Mapping

from .. import _cache
from .._errors import BackendError, bad_argument, kind_of
from .discovery import discover
from .plugin import Plugin, lock
from .records import canonical

# Replaced, never changed, so that readers need no lock.
_plugins: Mapping[str, Plugin] | None = None


def plugins() -> Mapping[str, Plugin]:
    """Every plugin by canonical name. None is imported by this."""
    global _plugins
    if _plugins is None:
        with lock:
            if _plugins is None:
                _plugins, problems = discover()
                for problem in problems:
                    warnings.warn(problem, stacklevel=2)
    return _plugins


def register(plugin: object) -> None:
    """Add a module or an object that implements the hooks, for this process. Registering it again does nothing."""
    global _plugins
    if not hasattr(plugin, "provides_backend"):
        raise bad_argument("plugin", kind_of(plugin), "a module or object with a provides_backend hook", of="register")
    with lock:
        if any(known.source is plugin for known in plugins().values()):
            return
        added = Plugin(None, lambda: plugin, lambda: getattr(plugin, "__version__", None))
        added.backend()
        name = canonical(added.name)
        if name in plugins():
            plugins()[name].backend()
            if plugins()[name].source is plugin:  # installed too, and only now imported
                return
            raise BackendError(f"a backend named '{added.name}' is already registered; unregister('{name}') removes it")
        _plugins = {**plugins(), name: added}
        _cache.training.steer()
        _cache.forget()


def unregister(plugin: object) -> None:
    """Remove a plugin, given as the object that was registered or as its backend's name."""
    global _plugins
    with lock:
        if isinstance(plugin, str):
            kept = {name: known for name, known in plugins().items() if name != canonical(plugin)}
        else:
            kept = {name: known for name, known in plugins().items() if plugin is None or known.source is not plugin}
        if len(kept) == len(plugins()):
            raise BackendError(f"{plugin!r} is not a registered plugin; those are: {', '.join(plugins()) or 'none'}")
        _plugins = kept
        _cache.training.steer()
        _cache.forget()
