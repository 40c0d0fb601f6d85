"""Finding installed plugins by their entry points, without importing them."""

import sys
import traceback
from typing import TYPE_CHECKING, Any

from .._errors import PluginWarning
from .plugin import Plugin
from .records import canonical

if TYPE_CHECKING:
    from importlib_metadata import EntryPoint, PackageMetadata

GROUP = "kernel_core.backends"


def discover() -> tuple[dict[str, Plugin], list[PluginWarning]]:
    """The installed plugins by name, and what to warn of once they are in place."""
    import importlib_metadata

    problems = []
    claims: dict[str, dict[str, tuple[Any, Any]]] = {}
    seen = set()
    # `entry_points()` would let one distribution's damaged metadata hide every plugin.
    for distribution in importlib_metadata.distributions():
        text = ""
        try:
            text = distribution.read_text("entry_points.txt") or ""
            if GROUP not in text:
                continue
            metadata = distribution.metadata  # read at once: an upgrade may remove the file while we run
            owner = canonical(metadata["Name"]).replace(".", "_")
            if owner in seen:  # the copy that is earlier on sys.path is the one that imports find
                continue
            seen.add(owner)
            for entry in distribution.entry_points.select(group=GROUP):
                claims.setdefault(canonical(entry.name), {})[owner] = entry, metadata
        except Exception as error:
            if GROUP in text:
                where = distribution.locate_file("")
                problems.append(PluginWarning(f"a kernel-core plugin in {where} has damaged metadata: {error!r}"))

    plugins = {}
    for name, owners in sorted(claims.items()):
        rivals = [owners[owner] for owner in sorted(owners)]
        plugins[name] = _plugin(*rivals[0])
        if len(rivals) > 1:
            names = [metadata["Name"] for _, metadata in rivals]
            message = f"the backend name '{name}' is claimed by {' and '.join(names)}; using {names[0]}"
            problems.append(PluginWarning(f"{message}. Uninstall the one that you do not want."))
    return plugins, problems


def _plugin(entry: "EntryPoint", metadata: "PackageMetadata") -> Plugin:
    version = metadata.get("Version")
    return Plugin(entry.name, entry.load, lambda: version, lambda: _is_importing(entry.module))


def _is_importing(module: str) -> bool:
    """Whether this thread is amid the top-level code of the module, or of a package that holds it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "<module>")
    return any(f"{module}.".startswith(f"{frame.f_globals.get('__name__')}.") for frame in frames)
