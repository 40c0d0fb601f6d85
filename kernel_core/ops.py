"""The built-in ops. Each runs the best installed kernel that is right for the hardware and the inputs.

Every op also takes `backend=` (a name, a kernel's id, or a list of them in order) and `device_type=`.
"""

import typing as _typing

from . import _composites  # noqa: F401 - it declares its ops, and those that they call
from ._calling.dispatch import entry_point as _entry_point
from ._selection.process import find_op as _find_op

__all__ = [  # noqa: F405
    "add_rms_norm", "attention", "attention_block", "cached_attention", "cross_entropy", "experts", "feed_forward",
    "gated_activation", "layer_norm", "linear", "linear_add", "linear_cross_entropy", "low_rank_add", "mlp_block",
    "norm_linear", "norm_qkv", "quantized_linear", "quantized_matmul", "rms_norm", "rope", "softmax",
]  # fmt: skip

if _typing.TYPE_CHECKING:
    from ._composites import *  # noqa: F403
    from ._ops.builtin import *  # noqa: F403
else:
    globals().update({name: _entry_point(_find_op(name)) for name in __all__})

    def __getattr__(name):
        if name.startswith("_"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _entry_point(_find_op(name))


def __dir__() -> list[str]:
    return __all__
