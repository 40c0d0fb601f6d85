"""Telling the user of a fallback, once for each op and reason."""

import logging

from .. import _cache
from .._errors import FallbackWarning, warn_caller
from .._plugins.call import Call

_log = logging.getLogger("kernel_core")
_told: dict[tuple[str, str, str], bool] = {}


def announce(call: Call, reason: str) -> None:
    """On the CPU the reference is about as fast as plain torch, so a log record does; elsewhere it warns."""
    key, on_cpu = (call.op, call.device.type, reason), call.device.type == "cpu"
    if key in _told or (on_cpu and not _log.isEnabledFor(logging.INFO)):
        return
    message = f"{call.op} on {call.device} falls back to the reference. {reason}"
    if on_cpu:
        _log.info(message)
    else:
        warn_caller(message, FallbackWarning)
    _cache.store(_told, key, True)  # not reached if the warning is an error, which then comes on every call
