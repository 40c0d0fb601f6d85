"""The built-in ops. Each runs the best installed kernel that is right for the hardware and the inputs.

Every op also takes `backend=` (a name, a kernel's id, or a list of them in order) and `device_type=`.
"""

import typing as _typing

from ._calling.dispatch import entry_point as _entry_point
from ._ops.builtin import __all__ as __all__
from ._selection.process import find_op as _find_op

if _typing.TYPE_CHECKING:
    from ._ops.builtin import *  # noqa: F403
else:
    globals().update({name: _entry_point(_find_op(name)) for name in __all__})

    def __getattr__(name):
        if name.startswith("_"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _entry_point(_find_op(name))


def __dir__() -> list[str]:
    return __all__
