"""Whether a mutant changes results, by random calls. It shares no sample, reference or comparison with the suite."""

import math
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch

import kernel_core as kc

from . import kernels

CALLS = 200
# Shares of a result's largest value, beyond what the ops allow.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2.5e-2}
Arguments = dict[str, Any]


class _Draw(random.Random):
    dtype: torch.dtype

    def size(self, most: int) -> int:
        """Small ones, and those of each order of magnitude, come equally often."""
        return int(math.exp(self.uniform(0, math.log(most + 1))))

    def tensor(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(self.getrandbits(32)))
        values = (values * scale).to(self.dtype)
        return values.mT.contiguous().mT if len(shape) > 1 and self.random() < 0.2 else values

    def rows(self, width: int, scale: float = 1.0) -> torch.Tensor:
        leading = [self.size(max(min(20_000 // width, 600), 2)), self.size(3)][: self.choice([0, 1, 1, 2])]
        return self.tensor(*leading, width, scale=scale)

    def maybe(self, value: Any) -> Any:
        return self.choice([None, value])


def _norm(d: _Draw, *vectors: str, **others: Any) -> Arguments:
    width = d.size(10_000) + 1
    given = {name: d.maybe(d.tensor(width)) for name in vectors}
    return dict(given, x=d.rows(width, d.choice([0.01, 1, 50])), eps=d.choice([1e-6, 1e-5, 1e-2]), **others)


def _rope(d: _Draw) -> Arguments:
    tokens, pairs = d.size(200), d.size(64)
    x, angles = d.tensor(d.size(4), tokens, 2 * pairs + d.choice([0, 1, 16])), d.tensor(tokens, pairs, scale=3)
    return dict(x=x, cos=angles.cos(), sin=angles.sin(), interleaved=d.random() < 0.5)


def _loss(d: _Draw) -> Arguments:
    rows, classes, ignored = d.size(50), d.size(2000), d.choice([-100, 0, 2])
    target = [d.randrange(classes) if d.random() < 0.8 else ignored for _ in range(rows)]
    given = dict(
        logits=d.tensor(rows, classes, scale=4), target=torch.tensor(target, dtype=d.choice([torch.int64, torch.int32]))
    )
    return dict(given, ignore_index=ignored, reduction=d.choice(["mean", "sum", "none"]))


def _linear(d: _Draw) -> Arguments:
    inputs, outputs = d.size(6000), d.size(40)
    return dict(x=d.rows(inputs), weight=d.tensor(outputs, inputs, scale=inputs**-0.5), bias=d.maybe(d.tensor(outputs)))


def _attention(d: _Draw) -> Arguments:
    batch, key_heads, group, dim, keys = d.size(2), d.size(2), d.size(3), d.size(32), d.size(6000)
    queries = d.size(max(min(8000 // keys, 100), 3))
    k, v = d.tensor(batch, key_heads, keys, dim), d.tensor(batch, key_heads, keys, d.choice([dim, 5]))
    hidden = d.tensor(queries, keys) > 0.7
    mask = d.choice([None, None, ~hidden, d.tensor(batch, 1, queries, keys).masked_fill(hidden, -math.inf)])
    options = dict(causal=d.random() < 0.5, scale=d.maybe(0.4), window=d.maybe(d.size(keys)), softcap=d.maybe(5.0))
    return dict(q=d.tensor(batch, key_heads * group, queries, dim, scale=2), k=k, v=v, mask=mask, **options)


def _mlp(d: _Draw) -> Arguments:
    hidden, inner, bits = d.size(200) + 1, d.size(200), d.choice([None, 4, 8])
    shapes = dict(gate_weight=(inner, hidden), up_weight=(inner, hidden), down_weight=(hidden, inner))
    weights = {name: d.tensor(*shape, scale=shape[1] ** -0.5) for name, shape in shapes.items()}
    given = {name: kc.quantize(each, bits) if bits else each for name, each in weights.items()}
    options = dict(eps=d.choice([1e-6, 1e-2]), activation=d.choice(_ACTIVATIONS))
    return dict(given, x=d.rows(hidden), norm_weight=d.tensor(hidden), **options)


_ACTIVATIONS = ["silu", "gelu", "gelu_tanh"]
INPUTS: dict[str, Callable[[_Draw], Arguments]] = {
    "rms_norm": lambda d: _norm(d, "weight", offset=d.choice([0.0, 1.0])),
    "layer_norm": lambda d: _norm(d, "weight", "bias"),
    "softmax": lambda d: dict(x=(x := d.rows(d.size(5000), d.choice([1, 60]))), dim=d.randrange(-x.ndim, x.ndim)),
    "gated_activation": lambda d: dict(
        gate=(gate := d.rows(d.size(5000), 3)), up=d.tensor(*gate.shape), activation=d.choice(_ACTIVATIONS)
    ),
    "rope": _rope,
    "cross_entropy": _loss,
    "linear": _linear,
    "attention": _attention,
    "mlp_block": _mlp,
}


def _results(op: str, functions: Mapping[str, Any], seed: int) -> tuple[list[torch.Tensor], torch.dtype]:
    """The output, and the gradients of some inputs if the kernel has a backward pass."""
    d = _Draw(seed)
    d.dtype = d.choice(list(TOLERANCE))
    given = INPUTS[op](d)
    if pack := functions.get(f"{op}_pack"):
        given["weight"] = pack(given["weight"])
    results = [functions[op](**given)]
    if backward := functions.get(f"{op}_backward"):
        names = [name for name, each in given.items() if isinstance(each, torch.Tensor)]
        needs, (output, saved) = d.sample(names, d.randint(1, len(names))), functions[f"{op}_forward"](**given)
        found = backward((d.tensor(*output.shape),), saved, frozenset(needs), given["offset"])
        results += [output, *(found[name].float().contiguous() for name in needs)]
    return results, d.dtype


class Judge:
    def __init__(self, op: str) -> None:
        self._op, self._right = op, [_results(op, vars(kernels), seed) for seed in range(CALLS)]

    def is_wrong(self, functions: Mapping[str, Any]) -> bool:
        """Whether, in some call, it raises or differs from the kernel that it was made from, in form or in value."""
        for seed, (expected, dtype) in enumerate(self._right):
            try:
                for got, right in zip(_results(self._op, functions, seed)[0], expected, strict=True):
                    allowed = TOLERANCE[dtype] * float(right.nan_to_num().abs().max()) + 1e-4
                    if got.shape != right.shape or got.dtype != right.dtype or not got.is_contiguous():
                        return True
                    if not torch.allclose(got.float(), right.float(), rtol=0, atol=allowed, equal_nan=True):
                        return True
            except Exception:
                return True
        return False
