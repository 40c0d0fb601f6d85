"""All that lies between a decoder layer's projections: head norms, rotation, the cache and attention."""

from math import nan
from typing import Any, Unpack

import torch

from .._errors import bad_argument
from .._ops.arguments import Arguments
from .._ops.builtin.attention import Mask
from .._ops.builtin.rope import tables
from .._ops.checks import bad_shape, check_dtype, check_eps, check_rank, check_shape
from .._ops.op import OPS, Output
from .._ops.parameters import A, Floats, FloatsOf, Options
from .._ops.samples import Inputs, Samples, having, sized
from .pieces import declare_composite, ops

# A signature says what callers may give. A body gets tensors.
# mypy: disable-error-code="union-attr, attr-defined, index, no-any-return"


def check_tables(given: Arguments, batch: int, seq: int, dim: int) -> None:
    check_rank(given, "cos", "batch or 1", "seq", "pairs")
    cos = given["cos"]
    if (cos.shape[0] != 1 and cos.shape[0] != batch) or cos.shape[1] != seq or 2 * cos.shape[2] > dim:
        raise bad_shape(given, "cos", f"[{batch} or 1, {seq}, at most {dim // 2}]")
    check_shape(given, "sin", cos.shape, "the shape of cos")


def cache_sample(t: Inputs, batch: int, heads: int, seq: int, total: int, dim: int) -> Arguments:
    """The cache is a view of a longer buffer, and the places to be written hold NaN."""
    keys, values = (t(batch, heads, total + 3, dim) for _ in "kv")
    keys[:, :, total - seq :] = values[:, :, total - seq :] = nan
    return dict(keys=keys[:, :, :total], values=values[:, :, :total])


def heads_sample(t: Inputs, seq: int, total: int, sizes: tuple[int, ...] = (2, 4, 2, 16), **others: Any) -> Arguments:
    batch, heads, key_heads, dim = sizes
    new = {
        name: t(batch, seq, count, dim).transpose(1, 2)
        for name, count in dict(q=heads, k=key_heads, v=key_heads).items()
    }
    return (
        new
        | cache_sample(t, batch, key_heads, seq, total, dim)
        | tables(t, 1, seq, dim // 2)
        | dict(causal=True)
        | others
    )


def _merged(t: Inputs) -> Arguments:
    return heads_sample(t, 3, 9, (2, 4, 4, 16)) | dict(
        zip("qkv", t(2, 3, 4, 48).transpose(1, 2).chunk(3, -1), strict=True)
    )


_PADDING = (False, (0, ..., slice(3)))
_SAMPLES: Samples = {
    "Gemma 3 decode": lambda t: heads_sample(t, 1, 300, (1, 4, 1, 256), q_norm=t(256), k_norm=t(256), offset=1.0),
    "prefill": lambda t: heads_sample(t, 70, 70, (1, 6, 2, 32)),
    "a batch decoding": lambda t: heads_sample(t, 1, 9, (5, 4, 2, 16), **tables(t, 5, 1, 8)),
    "a prompt after a cache": lambda t: heads_sample(t, 5, 22, scale=0.4),
    "GPT-2, with no rotation": lambda t: heads_sample(t, 3, 9, cos=None, sin=None),
    "GPT-NeoX's merged heads": lambda t: _merged(t) | tables(t, 1, 3, 3, dtype=t.other),
    "interleaved pairs": lambda t: heads_sample(t, 3, 9, interleaved=True, **tables(t, 1, 3, 5)),
    "one head norm": lambda t: heads_sample(t, 3, 9, k_norm=t(32, mean=1)[::2], eps=0.1),
    "a soft cap": lambda t: heads_sample(t, 3, 9, softcap=1.5),
    "a mask alone": lambda t: heads_sample(
        t, 7, 7, causal=False, mask=having(torch.ones(2, 1, 1, 7, dtype=torch.bool, device="cpu"), *_PADDING)
    ),
    "additive mask": lambda t: heads_sample(t, 3, 9, mask=t(2, 4, 3, 9)),
    "strided features": lambda t: heads_sample(t, 3, 9, q=t(2, 4, 16, 3).mT, v=t(2, 2, 3, 32)[..., ::2]),
    "a transposed cache": lambda t: heads_sample(t, 3, 9, keys=t(2, 2, 16, 9).mT, values=t(9, 2, 2, 16).movedim(0, 2)),
    "odd sizes": lambda t: heads_sample(t, 3, 4, (1, 3, 3, 7)),
    "zero tokens": lambda t: heads_sample(t, 0, 4),
    "zero samples": lambda t: heads_sample(t, 2, 4, (0, 4, 2, 16)),
    "NaN": lambda t: heads_sample(t, 1, 4, k=having(t(2, 2, 1, 16), nan, (1, 0, 0, 15))),
    **sized("tokens", lambda t, n: heads_sample(t, n, n + 2, (1, 2, 1, 16)), (1, 2, 7, 17, 33)),
}


def _outputs(given: Arguments) -> list[Output]:
    attention, options = OPS["attention"].outputs, dict(window=None, softcap=given["softcap"], mask=given["mask"])
    for name in ("q", "keys"):
        check_rank(given, name, "batch", "heads", "seq", "dim")
    (batch, heads, seq, dim), (_, key_heads, total, _) = given["q"].shape, given["keys"].shape
    if total < seq or key_heads * dim == 0:
        raise bad_shape(
            given, "keys", f"[{batch}, key heads, at least {seq}, dim]: the cache, with places for k at its end"
        )
    for name, length in (("k", seq), ("v", seq), ("keys", total), ("values", total)):
        check_shape(given, name, (batch, key_heads, length, dim), "to match q and keys")
        check_dtype(given, name, "q")
    assert attention is not None
    attention(dict(q=given["q"], k=given["keys"], v=given["values"], **options))
    check_eps(given)
    check_shape(given, "q_norm", (dim,), "one for each feature of a head")
    check_shape(given, "k_norm", (dim,), "one for each feature of a head")
    if (given["cos"] is None) != (given["sin"] is None):
        raise bad_argument(
            "sin", "None" if given["sin"] is None else "a tensor", "a tensor if cos is one, or else None"
        )
    if given["cos"] is not None:
        check_tables(given, batch, seq, dim)
    return [((batch, seq, heads * dim), given["q"].dtype)]


@declare_composite(
    "cached_attention", _outputs, _SAMPLES, growing={"keys": -2, "values": -2, "mask": -1}, mutates=("keys", "values")
)
def cached_attention(
    q: FloatsOf[A],
    k: Floats,
    v: Floats,
    keys: Floats,
    values: Floats,
    cos: Floats | None = None,
    sin: Floats | None = None,
    mask: Mask | None = None,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    interleaved: bool = False,
    q_norm: Floats | None = None,
    k_norm: Floats | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    **_: Unpack[Options],
) -> A:
    """Attention of `q` over a cache whose last `seq` places take `k` and `v`, as `[batch, seq, heads x dim]`.

    Inputs are `[batch, heads, seq, dim]`. `q_norm` and `k_norm` are the weights of RMS norms over each head. Then `q`
    and `k` are rotated, if there are tables, which are `[batch or 1, seq, pairs]`.
    """

    def turned(x: Any, gain: Any) -> Any:
        x = x if gain is None else ops.rms_norm(x, gain, eps, offset=offset)
        return x if cos is None else ops.rope(x, cos.unsqueeze(1), sin.unsqueeze(1), interleaved=interleaved)

    past = keys.shape[2] - q.shape[2]
    keys[:, :, past:], values[:, :, past:] = turned(k, k_norm), v
    attended = ops.attention(turned(q, q_norm), keys, values, mask, causal=causal, scale=scale, softcap=softcap)
    return attended.transpose(1, 2).flatten(2).contiguous()
