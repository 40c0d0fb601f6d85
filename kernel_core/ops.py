"""The built-in ops. Each runs the best installed kernel that is right for the hardware and the inputs.

Every op also takes `backend=` (a name, a kernel's id, or a list of them in order) and `device_type=`.
"""

# The functions here are signatures and documentation; `_dispatched` supplies each one's behaviour.
# mypy: disable-error-code="empty-body"

import functools as _functools
import typing as _typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from . import _torch  # noqa: F401 - first, since it refuses a torch on which the other imports might fail
from ._calling.dispatch import entry_point as _entry_point
from ._quantized import QuantizedWeight
from ._selection.process import find_op as _find_op

__all__ = [
    "add_rms_norm",
    "attention",
    "attention_block",
    "cross_entropy",
    "gated_activation",
    "layer_norm",
    "linear",
    "mlp_block",
    "quantized_linear",
    "quantized_matmul",
    "rms_norm",
    "rope",
    "softmax",
]


class _Array(Protocol):
    """A torch tensor, a NumPy array, or anything else that speaks DLPack."""

    def __dlpack__(self) -> Any: ...


_A = _typing.TypeVar("_A", bound=_Array)
_F = _typing.TypeVar("_F", bound=Callable[..., Any])
_Backends = str | Sequence[str] | None


def _dispatched(declaration: _F) -> _F:
    return _typing.cast(_F, _functools.update_wrapper(_entry_point(_find_op(declaration.__name__)), declaration))


@_dispatched
def rms_norm(
    x: _A,
    weight: _Array | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    backend: _Backends = None,
    device_type: str | None = None,
) -> _A:
    """`x / sqrt(mean(x ** 2) + eps)` over the last dimension, times `offset + weight` if there is a weight."""


@_dispatched
def add_rms_norm(
    x: _A,
    residual: _Array,
    weight: _Array | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    backend: _Backends = None,
    device_type: str | None = None,
) -> tuple[_A, _A]:
    """`(rms_norm(s), s)`, where `s` is `x + residual` rounded to the dtype of `x`."""


@_dispatched
def layer_norm(
    x: _A,
    weight: _Array | None = None,
    bias: _Array | None = None,
    eps: float = 1e-5,
    *,
    backend: _Backends = None,
    device_type: str | None = None,
) -> _A:
    """Layer normalisation over the last dimension."""


@_dispatched
def softmax(x: _A, dim: int = -1, *, backend: _Backends = None, device_type: str | None = None) -> _A:
    """As `torch.softmax`."""


@_dispatched
def gated_activation(
    gate: _A,
    up: _Array,
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
    *,
    backend: _Backends = None,
    device_type: str | None = None,
) -> _A:
    """`activation(gate) * up`, for tensors of one shape."""


@_dispatched
def rope(
    x: _A,
    cos: _Array,
    sin: _Array,
    *,
    interleaved: bool = False,
    backend: _Backends = None,
    device_type: str | None = None,
) -> _A:
    """Rotate the first `r` features of `x` in pairs, and pass the rest.

    `cos` and `sin` have width `r / 2` and broadcast over the other dimensions of `x`. Feature `i` pairs with
    `i + r / 2`; if `interleaved`, `2 i` pairs with `2 i + 1`.
    """


@_dispatched
def attention(
    q: _A,
    k: _Array,
    v: _Array,
    mask: _Array | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    backend: _Backends = None,
    device_type: str | None = None,
) -> _A:
    """Attention over `[batch, heads, seq, dim]`. `k` and `v` may have fewer heads, and `v` another `dim`.

    `mask` broadcasts, and is boolean (True attends) or additive. The last query stands at the last key: `causal` hides
    the keys after a query, and `window` those that are `window` or more before it. `softcap` bounds the scores, as
    `softcap * tanh(score / softcap)`, before the mask. A query that sees no key gives zeros.
    """


@_dispatched
def linear(
    x: _A, weight: _Array, bias: _Array | None = None, *, backend: _Backends = None, device_type: str | None = None
) -> _A:
    """`x @ weight.T + bias`."""


@_dispatched
def cross_entropy(
    logits: _A,
    target: _Array,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    backend: _Backends = None,
    device_type: str | None = None,
) -> _A:
    """The loss of `[rows, classes]` logits against integer targets, in float32 (float64 for float64)."""


@_dispatched
def quantized_matmul(
    a: _A,
    b: _Array,
    *,
    a_scale: _Array | None = None,
    a_zero: _Array | None = None,
    b_scale: _Array | None = None,
    b_zero: _Array | None = None,
    backend: _Backends = None,
    device_type: str | None = None,
) -> _A:
    """`((a - a_zero) * a_scale) @ ((b - b_zero) * b_scale)` in float32, for an int8 or floating `a` and an int8 `b`.

    Each scale and zero broadcasts against its matrix.
    """


@_dispatched
def quantized_linear(
    x: _A,
    weight: QuantizedWeight,
    bias: _Array | None = None,
    *,
    quantize_input: bool = False,
    backend: _Backends = None,
    device_type: str | None = None,
) -> _A:
    """`linear` with a weight from `quantize`. `quantize_input` lets the kernel round `x` to int8 in each group."""


@_dispatched
def attention_block(
    x: _A,
    norm_weight: _Array,
    q_weight: _Array | QuantizedWeight,
    k_weight: _Array | QuantizedWeight,
    v_weight: _Array | QuantizedWeight,
    o_weight: _Array | QuantizedWeight,
    cos: _Array,
    sin: _Array,
    keys: _Array,
    values: _Array,
    mask: _Array | None = None,
    q_bias: _Array | None = None,
    k_bias: _Array | None = None,
    v_bias: _Array | None = None,
    o_bias: _Array | None = None,
    q_norm: _Array | None = None,
    k_norm: _Array | None = None,
    eps: float = 1e-6,
    scale: float | None = None,
    window: int | None = None,
    quantize_input: bool = False,
    *,
    backend: _Backends = None,
    device_type: str | None = None,
) -> _A:
    """`x` plus a decoder layer's causal self-attention over `rms_norm(x, norm_weight, eps)`.

    `x` is `[batch, seq, hidden]`, and `cos` and `sin` are `[batch or 1, seq, pairs]`. `keys` and `values` are the
    cache, `[batch, key heads, total, dim]`: the op writes their last `seq` places. `q_norm` and `k_norm` are the
    weights of RMS norms over each head, ahead of the rotation.
    """


@_dispatched
def mlp_block(
    x: _A,
    norm_weight: _Array,
    gate_weight: _Array | QuantizedWeight,
    up_weight: _Array | QuantizedWeight,
    down_weight: _Array | QuantizedWeight,
    eps: float = 1e-6,
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu",
    quantize_input: bool = False,
    *,
    backend: _Backends = None,
    device_type: str | None = None,
) -> _A:
    """`x + down(activation(gate(n)) * up(n))`, where `n` is `rms_norm(x, norm_weight, eps)`."""


if not _typing.TYPE_CHECKING:  # so that a type checker still reports a misspelt op

    def __getattr__(name):
        if name.startswith("_"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _entry_point(_find_op(name))


def __dir__() -> list[str]:
    return __all__
