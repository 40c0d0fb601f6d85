"""Why a Triton kernel declines a call."""

from collections.abc import Callable, Collection
from math import prod

import kernel_core as kc

from ._fused_attention import attended

Limit = Callable[[kc.Call], str | None]

# Offsets have 64 bits. An index along one dimension has 32, and attention adds up to three of them.
_LONGEST = 2**29
_LARGEST_HEAD = 256
_DECODING_ROWS = 4  # from here on, matrix units repay the idle rows of their tile
_BATCH_ROWS = 64  # from here on, a product takes longer than the host needs to call it by itself
_DECODING_QUERIES = 64  # counted over the heads that share their keys


def indexable(call: kc.Call) -> str | None:
    for name, spec in call.arguments.items():
        if isinstance(spec, (kc.TensorSpec, kc.QuantizedSpec)) and max(spec.shape, default=0) > _LONGEST:
            return f"a dimension of {name} is longer than 2**29"
    return None


def rows_indexable(call: kc.Call) -> str | None:
    return "x has more than 2**29 rows" if prod(call["x"].shape[:-1]) > _LONGEST else indexable(call)


def few_rows(call: kc.Call, most: int = _DECODING_ROWS) -> str | None:
    return f"is for decoding, and x has more than {most} rows" if prod(call["x"].shape[:-1]) > most else indexable(call)


def _weights(call: kc.Call) -> dict[str, kc.TensorSpec | kc.QuantizedSpec]:
    return {n: each for n, each in call.arguments.items() if n.endswith("weight") and each and n != "norm_weight"}


def step_by_step(quantized: bool, call: kc.Call) -> str | None:
    if any(isinstance(each, kc.QuantizedSpec) for each in _weights(call).values()) != quantized:
        return f"is for {'quantized' if quantized else 'dense'} weights"
    return few_rows(call, _BATCH_ROWS)


def in_one_launch(quantized: bool, call: kc.Call) -> str | None:
    weights = _weights(call)
    if any(isinstance(each, kc.QuantizedSpec) != quantized for each in weights.values()):
        return f"is for {'quantized' if quantized else 'dense'} weights"
    formats = {
        (each.bits, each.group_size) if isinstance(each, kc.QuantizedSpec) else (each.dtype, each.strides)
        for name, each in weights.items()
        if name not in ("o_weight", "down_weight")
    }
    return "weights that share their input differ in format" if len(formats) > 1 else few_rows(call)


def heads_fit(call: kc.Call) -> str | None:
    q, _, v = attended(call)
    if max(q.shape[3], v.shape[3]) > _LARGEST_HEAD:
        return f"a head has more than {_LARGEST_HEAD} features"
    return "q has more than 2**29 rows in a sample" if prod(q.shape[1:3]) > _LONGEST else indexable(call)


def few_queries(call: kc.Call) -> str | None:
    q, k, _ = attended(call)
    if q.shape[2] > 1 and q.shape[2] * q.shape[1] > _DECODING_QUERIES * k.shape[1]:
        return f"is for decoding, and more than {_DECODING_QUERIES} queries share a key head"
    return heads_fit(call)


def both(first: Limit, second: Limit, call: kc.Call) -> str | None:
    return first(call) or second(call)


def only_on(architectures: Collection[str], call: kc.Call) -> str | None:
    return None if call.device.arch in architectures else "has not been found faster on this architecture"
