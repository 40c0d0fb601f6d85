"""What happens when a kernel cannot be built or trusted, and the variable that decides it."""

import os
import warnings

import kernel_core as kc

VARIABLE = "KERNEL_CORE_GPU_CHECK"
_MODES = {"": "on", "1": "on", "on": "on", "true": "on", "0": "off", "off": "off", "false": "off", "debug": "debug"}
_told: set[str] = set()


def mode() -> str:
    given = os.environ.get(VARIABLE, "")
    try:
        return _MODES[given.strip().lower()]
    except KeyError:
        raise kc.ArgumentError(f"{VARIABLE}: got {given!r}, expected 1, 0 or debug") from None


def report(what: str, error: kc.KernelUnavailable, instead: str) -> None:
    """Warn once for each cause. When debugging, raise an error that the dispatcher does not catch."""
    if mode() == "debug":
        raise RuntimeError(f"{what} cannot run: {error}") from error
    if str(error) not in _told:
        warnings.warn(f"{what} cannot run: {error}. {instead}", kc.PluginWarning, stacklevel=2)
        _told.add(str(error))
