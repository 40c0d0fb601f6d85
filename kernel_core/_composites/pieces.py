"""What the composites' bodies, checks and samples share."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.nn import functional

from .._calling.dispatch import entry_point
from .._ops import builtin
from .._ops.arguments import Arguments
from .._ops.checks import check_shape
from .._ops.declaration import declare
from .._ops.op import OPS, Outputs
from .._ops.parameters import Floats
from .._ops.samples import Inputs, Samples, quantized
from .._quantized import QuantizedWeight

ops = SimpleNamespace(**{name: entry_point(OPS[name]) for name in builtin.__all__})
Matrix = Floats | QuantizedWeight
_F = TypeVar("_F", bound=Callable[..., Any])


def declare_composite(name: str, outputs: Outputs, samples: Samples, **options: Any) -> Callable[[_F], _F]:
    return declare(name, composite=True, outputs=outputs, samples=samples, autocast="keep", **options)


def project(x: Any, weight: Any, bias: Any, quantize_input: bool) -> Any:
    if isinstance(weight, QuantizedWeight):
        return ops.quantized_linear(x, weight, bias, quantize_input=quantize_input)
    return ops.linear(x, weight, bias)


def activated(x: Any, activation: str) -> Any:
    if activation == "relu":
        return functional.relu(x)
    if activation == "silu":
        return functional.silu(x)
    return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def plus(change: Any, x: Any) -> Any:
    """In place, unless a kernel may have saved `change` for its backward pass."""
    return (change + x).contiguous() if change.requires_grad else change.add_(x)


def check_projection(given: Arguments, prefix: str, shape: tuple[int, int], because: str) -> None:
    check_shape(given, f"{prefix}weight", shape, because)
    check_shape(given, f"{prefix}bias", shape[:1], f"one for each row of {prefix}weight")


def projection(t: Inputs, outputs: int, inputs: int) -> torch.Tensor:
    return t(outputs, inputs, scale=max(inputs, 1) ** -0.5)


def with_quantized(dense: Samples, few: list[str], projections: list[str]) -> Samples:
    """The samples; each again with int8 or int4 weights and rounded inputs; and a `few` in the other formats."""
    samples = dict(dense)
    for index, name in enumerate(dense):
        if "weight" not in name:
            samples |= quantized({name: dense[name]}, projections, (8, 4)[index % 2], 32, True)
    for name in few:
        for form in ((8, 32, False), (4, 32, False), (8, 32, True), (4, 24, True)):
            samples |= quantized({name: dense[name]}, projections, *form)
        if len(projections) > 1:
            samples |= quantized({name: dense[name]}, projections[1:2], 8, 32, True, " in part")
    return samples
