"""Telling the user of a fallback, once for each op and reason."""

import logging
import sys
import warnings
from pathlib import Path
from types import FrameType

from .. import _cache
from .._errors import FallbackWarning
from .._plugins.call import Call

_log = logging.getLogger("kernel_core")
_PACKAGE = f"{Path(__file__).parents[1] / '_'}"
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
        warnings.warn(message, FallbackWarning, stacklevel=_depth_of_caller())
    _cache.store(_told, key, True)  # not reached if the warning is an error, which then comes on every call


def _depth_of_caller() -> int:
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    return depth
