"""The ways to compute each op in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kernel_core as kc

Inputs = dict[str, Any]
EPS = 1e-6  # the default of kc.ops.rms_norm


@dataclass(frozen=True)
class Route:
    run: Callable[..., Any]
    # From the op's arguments to `run`'s. It is not timed, as a model packs its weights once.
    prepare: Callable[..., Inputs] = dict
    # Set for a route that rounds more coarsely than the inputs' dtype: see measuring.PEER_TOLERANCE.
    tolerance: float = 0.0
    compilable: bool = True


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return torch.rms_norm(x, weight.shape, weight, EPS)


def _rms_norm_in_place(x: Tensor, weight: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (x * norm.square_().div_(x.shape[-1]).add_(EPS).rsqrt_().to(x.dtype)).mul_(weight)


def _add_then(norm: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., object]:
    def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        s = x + residual
        return norm(s, weight), s

    return add_rms_norm


def _gated(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    if activation == "silu":
        return F.silu(gate).mul_(up)
    return F.gelu(gate, approximate="none" if activation == "gelu" else "tanh").mul_(up)


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _rope_in_place(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out = torch.empty_like(x)
    (a, b), (first, second) = x.chunk(2, -1), out.chunk(2, -1)
    torch.mul(a, cos, out=first).addcmul_(b, sin, value=-1)
    torch.mul(b, cos, out=second).addcmul_(a, sin)
    return out


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """The cases have one query, which sees every key, or as many queries as keys."""
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal and q.shape[2] > 1, enable_gqa=True)


def _sdpa_by_group(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """For one query: a group's heads stand as the queries of its key head, which is then read once."""
    return F.scaled_dot_product_attention(q.view(*k.shape[:2], -1, q.shape[3]), k, v).reshape(q.shape)


def _sdpa_widened(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return (_sdpa if q.shape[2] > 1 else _sdpa_by_group)(q.float(), k.float(), v.float(), causal).to(q.dtype)


def _linear_widened(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.float(), weight.float()).to(x.dtype)


def _per_row(x: Tensor, weight: kc.QuantizedWeight, quantize_input: bool) -> Inputs:
    """Torch's int8 ops have one scale for each output, so they are given the weight rounded that way."""
    matrix = weight.dequantize()
    scales = (matrix.abs().amax(1) / 127).bfloat16()
    codes = (matrix / scales[:, None]).round_().clamp_(-127, 127).to(torch.int8)
    return dict(x=x, codes=codes, scales=scales.to(x.dtype))


def _int8pack(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return torch._weight_int8pack_mm(x, codes, scales)


def _int8_widened(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x.float(), codes.float()).mul_(scales).to(x.dtype)


def _int8_dynamic(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    steps = x.abs().amax(-1, keepdim=True).float() / 127
    return (torch._int_mm((x / steps).round_().to(torch.int8), codes.T) * steps).mul_(scales).to(x.dtype)


def _int4_packed(x: Tensor, weight: kc.QuantizedWeight, quantize_input: bool) -> Inputs:
    """The same codes and scales, in torch's layout."""
    scales = weight.scales.transpose(0, 1).flatten(1)
    levels = weight.dequantize() / scales.T.repeat_interleave(weight.group_size, 1)
    codes = torch._convert_weight_to_int4pack_for_cpu(levels.round_().int() + 8, 1)
    return dict(x=x, codes=codes, scales=torch.stack([scales, torch.zeros_like(scales)], -1).to(x.dtype))


def _int4pack(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return torch._weight_int4pack_mm_for_cpu(x, codes, x.shape[1] // len(scales), scales)


def _int4_nibbles(x: Tensor, weight: kc.QuantizedWeight, quantize_input: bool) -> Inputs:
    scales = weight.scales.transpose(1, 2).flatten(0, 1).float()[..., None]
    low, high = ((weight.dequantize().view(*scales.shape[:2], -1) / scales).round_() + 8).byte().chunk(2, -1)
    return dict(x=x, codes=low | high << 4, scales=scales)


def _int4_widened(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    weight = torch.cat([codes & 15, codes >> 4], -1).float().sub_(8).mul_(scales)
    return F.linear(x.float(), weight.flatten(1)).to(x.dtype)


def _in_bfloat16(route: Route) -> Route:
    """Torch's packed kernels are fastest in bfloat16, and `quantize_input` allows a coarser rounding than that."""
    return Route(
        lambda x, codes, scales: route.run(x.bfloat16(), codes, scales).to(x.dtype),
        lambda x, **rest: route.prepare(x.bfloat16(), **rest) | dict(x=x),
        max(route.tolerance, 3e-2),
    )


RMS_NORM = {"rms_norm": Route(_rms_norm), "in place": Route(_rms_norm_in_place, compilable=False)}
ADD_RMS_NORM = {
    "rms_norm": Route(_add_then(_rms_norm)),
    "in place": Route(_add_then(_rms_norm_in_place), compilable=False),
}
LAYER_NORM = {"layer_norm": Route(lambda x, weight, bias: torch.layer_norm(x, weight.shape, weight, bias))}
SOFTMAX = {"softmax": Route(lambda x: x.softmax(-1))}
GATED = {"activation, mul_": Route(_gated)}
ROPE = {"cat": Route(_rope), "in place": Route(_rope_in_place, compilable=False)}
CROSS_ENTROPY = {"cross_entropy": Route(lambda logits, target: F.cross_entropy(logits, target).float())}


def attention(tokens: int, dtype: torch.dtype) -> dict[str, Route]:
    routes = {"SDPA": Route(_sdpa)}
    if tokens == 1:
        routes["SDPA by group"] = Route(_sdpa_by_group)
    if dtype != torch.float32:
        routes["SDPA widened"] = Route(_sdpa_widened)
    return routes


def linear(dtype: torch.dtype) -> dict[str, Route]:
    routes = {"linear": Route(lambda x, weight: F.linear(x, weight))}
    return routes if dtype == torch.float32 else routes | {"widened": Route(_linear_widened)}


def quantized_matmul(dtype: torch.dtype) -> dict[str, Route]:
    routes = {"widened": Route(lambda a, b, b_scale: (a.float() @ b.float()).mul_(b_scale))}
    if dtype == torch.int8:
        routes["_int_mm"] = Route(lambda a, b, b_scale: torch._int_mm(a, b) * b_scale)
    if dtype == torch.bfloat16:
        routes["int8pack"] = Route(
            lambda a, b, b_scale: _int8pack(a, b, b_scale).float(),
            lambda a, b, b_scale: dict(a=a, b=b.T, b_scale=b_scale[0].bfloat16()),
        )
    return routes


def quantized_linear(bits: int, quantize_input: bool, dtype: torch.dtype) -> dict[str, Route]:
    if bits == 8:
        routes = {"int8pack": Route(_int8pack, _per_row, 0.08), "widened": Route(_int8_widened, _per_row, 0.08)}
    else:
        routes = {"int4pack": Route(_int4pack, _int4_packed), "widened": Route(_int4_widened, _int4_nibbles)}
    if quantize_input and dtype == torch.float32:
        routes[f"int{bits}pack, bfloat16"] = _in_bfloat16(routes[f"int{bits}pack"])
    if quantize_input and bits == 8:
        routes["_int_mm"] = Route(_int8_dynamic, _per_row, 0.1)
    return routes
