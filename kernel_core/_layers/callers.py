"""Which other library is calling, where one needs something else of a packed weight and gives no other sign."""

import sys
import traceback
from types import FrameType


def caller(module: str, *functions: str) -> FrameType | None:
    """The innermost running frame of one of these functions, given by their qualified names."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_qualname in functions)
    return next((frame for frame in frames if frame.f_globals.get("__name__", "").startswith(module)), None)


def called_by(package: str, within: str = "") -> bool:
    """Whether the function that asks was called straight from this package, by one whose qualified name starts so."""
    frame = sys._getframe(2)
    return frame.f_code.co_qualname.startswith(within) and f"{frame.f_globals.get('__name__')}.".startswith(
        f"{package}."
    )
