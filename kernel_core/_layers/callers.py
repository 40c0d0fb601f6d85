"""Which other library is calling, where one needs something else of a packed weight and gives no other sign."""

import sys
import traceback
from types import FrameType


def caller(module: str, *functions: str) -> FrameType | None:
    """The innermost running frame of one of these functions, given by their qualified names."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_qualname in functions)
    return next((frame for frame in frames if frame.f_globals.get("__name__", "").startswith(module)), None)


def called_by(module: str) -> bool:
    """Whether the function that asks was called straight from this module or package."""
    return f"{sys._getframe(2).f_globals.get('__name__')}.".startswith(f"{module}.")
