"""Scaled dot-product attention."""

from math import inf, nan
from typing import Annotated, Unpack

import torch

from ..._errors import bad_argument
from ..arguments import Arguments
from ..checks import check_broadcasts, check_dtype, check_rank, check_shape, check_window
from ..declaration import declare
from ..op import Output
from ..parameters import FLOATS, A, Array, Floats, FloatsOf, Options
from ..samples import Inputs, Samples, having, sized
from ..tolerance import arithmetic_step

Mask = Annotated[Array, (torch.bool, *FLOATS)]


def _qkv(t: Inputs, queries: int, keys: int, heads: int = 4, key_heads: int = 2, dim: int = 32) -> Arguments:
    return dict(q=t(2, heads, queries, dim), k=t(2, key_heads, keys, dim), v=t(2, key_heads, keys, dim))


def _unwritten_tail(t: Inputs) -> Arguments:
    given = _qkv(t, 3, 20)
    given["k"][:, :, 15:] = given["v"][:, :, 15:] = nan
    return dict(given, mask=torch.arange(20, device="cpu") < 15)


def _fused(t: Inputs) -> Arguments:
    return dict(zip("qkv", t(2, 9, 3, 4, 32).permute(2, 0, 3, 1, 4), strict=True), causal=True)


_SAMPLES: Samples = {
    "SmolLM2-135M decode": lambda t: dict(_qkv(t, 1, 300, 9, 3, 64), causal=True),
    "SmolLM2-135M prefill": lambda t: dict(_qkv(t, 70, 70, 9, 3, 64), causal=True),
    "Llama-3 long cache": lambda t: dict(q=t(1, 4, 1, 128), k=t(1, 1, 2100, 128), v=t(1, 1, 2100, 128)),
    "BERT padding": lambda t: dict(_qkv(t, 19, 19, 6, 6), mask=t.mask(2, 1, 1, 19)),
    "T5 position bias": lambda t: dict(_qkv(t, 11, 13, 4, 4, 64), mask=t(1, 4, 11, 13), scale=1.0),
    "Mistral window": lambda t: dict(_qkv(t, 70, 150), causal=True, window=37),
    "Gemma 2 softcap": lambda t: dict(_qkv(t, 9, 9, 2, 1, 256), causal=True, softcap=2.0, mask=t(9, 9)),
    "DeepSeek value dim": lambda t: dict(q=t(1, 2, 5, 192), k=t(1, 2, 9, 192), v=t(1, 2, 9, 128)),
    "causal, 1 query and 5 keys": lambda t: dict(_qkv(t, 1, 5), causal=True),
    "causal, 2 queries and 5 keys": lambda t: dict(_qkv(t, 2, 5), causal=True),
    "causal, 5 queries and 2 keys": lambda t: dict(_qkv(t, 5, 2), causal=True),
    "causal with a mask per head": lambda t: dict(_qkv(t, 7, 9), mask=t.mask(2, 4, 7, 9), causal=True),
    "window while decoding": lambda t: dict(_qkv(t, 1, 90), causal=True, window=20),
    "window without causal": lambda t: dict(_qkv(t, 6, 9), window=3),
    "window of one": lambda t: dict(_qkv(t, 6, 6), causal=True, window=1),
    "negative scale": lambda t: dict(_qkv(t, 5, 9), scale=-0.3, causal=True),
    "a row of False": lambda t: dict(_qkv(t, 4, 6), mask=having(t.mask(4, 6), False, 2)),
    "a row of -inf": lambda t: dict(_qkv(t, 4, 6), mask=having(t(4, 6), -inf, 1, (0, 2))),
    "first keys masked": lambda t: dict(_qkv(t, 2, 200), mask=having(t(200), -inf, slice(150))),
    "mask of another dtype": lambda t: dict(_qkv(t, 4, 6), mask=t(6, 4, dtype=t.other).T),
    "mask over queries alone": lambda t: dict(_qkv(t, 6, 9), mask=t.mask(6, 1)),
    "slices of a fused QKV": _fused,
    "transposed keys": lambda t: dict(_qkv(t, 5, 9), k=t(2, 2, 32, 9).mT, v=t(2, 2, 9, 64)[..., ::2]),
    "large scores": lambda t: dict(_qkv(t, 5, 40), q=t(2, 4, 5, 32, scale=50)),
    "zero queries": lambda t: _qkv(t, 0, 5),
    "zero keys": lambda t: _qkv(t, 3, 0),
    "NaN in a query": lambda t: dict(_qkv(t, 4, 6), q=having(t(2, 4, 4, 32), nan, (0, 1, 2, 3))),
    "NaN in a key": lambda t: dict(_qkv(t, 4, 6), k=having(t(2, 2, 6, 32), nan, (0, 1, 2, 3))),
    "NaN behind the mask": _unwritten_tail,
    **sized("length", lambda t, n: dict(_qkv(t, n, n, 2, 1, 64), causal=True), (1, 15, 16, 17, 33, 64, 65, 129)),
    **sized("keys", lambda t, n: _qkv(t, 1, n, dim=64), (1, 7, 16, 17, 63, 65, 257)),
    **sized("dim", lambda t, n: _qkv(t, 5, 9, dim=n), (1, 7, 17, 40, 80, 96)),
    "window wider than the cache": lambda t: dict(_qkv(t, 1, 5), causal=True, window=9),
    "window past whole tiles": lambda t: dict(q=t(1, 2, 1, 32), k=t(1, 1, 2300, 32), v=t(1, 1, 2300, 32), window=50),
}


def _slack(arguments: Arguments, dtype: torch.dtype) -> torch.Tensor | float:
    """An output is a weighted mean of values, so an error in the weights scales with the values, not the result.

    The weights carry the rounding of their scores, and matrix units take them in the inputs' dtype.
    """
    q, k, v = (arguments[name].nan_to_num(0, 0, 0) for name in "qkv")
    if not (q.numel() and k.numel() and v.numel()):
        return 0.0
    scale = q.shape[-1] ** -0.5 if arguments["scale"] is None else abs(arguments["scale"])
    scores = scale * q.norm(dim=-1, keepdim=True) * k.norm(dim=-1).max()
    weights = arithmetic_step(dtype) * (2 + scores) + torch.finfo(dtype).eps / 4
    slack: torch.Tensor = weights * v.abs().amax(2, keepdim=True).repeat_interleave(q.shape[1] // v.shape[1], 1)
    return slack


def _outputs(given: Arguments) -> list[Output]:
    for name in "qkv":
        check_rank(given, name, "batch", "heads", "seq", "dim")
        check_dtype(given, name, "q")
    batch, heads, queries, dim = given["q"].shape
    (_, key_heads, keys, _), value_dim, softcap = given["k"].shape, given["v"].shape[3], given["softcap"]
    check_shape(given, "k", (batch, key_heads, keys, dim), "with the batch and dim of q")
    check_shape(given, "v", (batch, key_heads, keys, value_dim), "with the batch, heads and seq of k")
    if heads != key_heads and (key_heads == 0 or heads < key_heads or heads % key_heads != 0):
        raise bad_argument("k", f"{key_heads} heads", f"a divisor of the {heads} heads of q")
    check_broadcasts(given, "mask", (batch, heads, queries, keys))
    check_window(given)
    if softcap is not None and not 0 < softcap < inf:
        raise bad_argument("softcap", softcap, "a finite positive number, or None")
    return [((batch, heads, queries, value_dim), given["q"].dtype)]


@declare("attention", body=False, outputs=_outputs, slack=_slack, autocast=("lower", ["q", "k", "v"]), samples=_SAMPLES)
def attention(
    q: FloatsOf[A],
    k: Floats,
    v: Floats,
    mask: Mask | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    **_: Unpack[Options],
) -> A:
    """Attention over `[batch, heads, seq, dim]`. `k` and `v` may have fewer heads, and `v` another `dim`.

    `mask` broadcasts, and is boolean (True attends) or additive. The last query stands at the last key: `causal` hides
    the keys after a query, and `window` those that are `window` or more before it. `softcap` bounds the scores, as
    `softcap * tanh(score / softcap)`, before the mask. A query that sees no key gives zeros.
    """
