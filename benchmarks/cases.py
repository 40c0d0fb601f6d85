"""What is measured: each op's inputs at real models' shapes, its peers, and the limit that the hardware sets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import torch

import kernel_core as kc

from . import routes
from .routes import Inputs, Route

FLOATS = (torch.float32, torch.bfloat16)
ROW_WISE = ("rms_norm", "add_rms_norm", "layer_norm", "softmax", "gated_activation", "rope", "cross_entropy")
OPS = (*ROW_WISE, "attention", "linear", "quantized_matmul", "quantized_linear")
# The geometric mean is over the first two. "large" is 4096 x 4096, for the row-wise ops.
PHASES = ("decode", "prefill", "large")
PREFILL = 512  # tokens


@dataclass(frozen=True)
class Case:
    op: str
    shape: str
    dtype: torch.dtype
    inputs: Callable[[], Inputs]  # the op's keyword arguments
    routes: Mapping[str, Route]  # the fastest stands for eager torch
    limit: Literal["copy", "read", "arithmetic"] = "copy"
    multiply_adds: int = 0
    cold: bool = False  # each call finds its large inputs in memory, not in a cache
    phase: str = ""


def _normal(dtype: torch.dtype, *shape: int, scale: float = 1) -> torch.Tensor:
    return torch.randn(shape).mul_(scale).to(dtype)


def row_wise(op: str, rows: int, width: int, dtype: torch.dtype, activation: str = "silu") -> Case:
    def inputs() -> Inputs:
        x, weight = _normal(dtype, rows, width), _normal(dtype, width)
        match op:
            case "rms_norm":
                return dict(x=x, weight=weight)
            case "add_rms_norm":
                return dict(x=x, residual=_normal(dtype, rows, width), weight=weight)
            case "layer_norm":
                return dict(x=x, weight=weight, bias=_normal(dtype, width))
            case "gated_activation":
                return dict(gate=x, up=_normal(dtype, rows, width), activation=activation)
            case "cross_entropy":
                return dict(logits=x, target=torch.randint(width, (rows,)))
        return dict(x=x)

    peers = {
        "rms_norm": routes.RMS_NORM,
        "add_rms_norm": routes.ADD_RMS_NORM,
        "layer_norm": routes.LAYER_NORM,
        "softmax": routes.SOFTMAX,
        "gated_activation": routes.GATED,
        "cross_entropy": routes.CROSS_ENTROPY,
    }
    shape = f"{rows} x {width}" + f", {activation}" * (op == "gated_activation")
    return Case(op, shape, dtype, inputs, peers[op], "read" if op == "cross_entropy" else "copy")


def rope(tokens: int, dim: int, dtype: torch.dtype, heads: int = 32) -> Case:
    def inputs() -> Inputs:
        angles = torch.arange(100, 100 + tokens)[:, None] / 10_000 ** (torch.arange(0, dim, 2) / dim)
        return dict(x=_normal(dtype, 1, heads, tokens, dim), cos=angles.cos().to(dtype), sin=angles.sin().to(dtype))

    return Case("rope", f"{heads} x {tokens} x {dim}", dtype, inputs, routes.ROPE)


def attention(tokens: int, keys: int, dtype: torch.dtype, heads: int = 32, key_heads: int = 8, dim: int = 128) -> Case:
    def inputs() -> Inputs:
        k, v = (_normal(dtype, 1, key_heads, keys, dim) for _ in "kv")
        return dict(q=_normal(dtype, 1, heads, tokens, dim), k=k, v=v, causal=True)

    shape = f"{heads}/{key_heads} heads, {tokens} x {keys} x {dim}"
    visible = tokens * keys - tokens * (tokens - 1) // 2
    case = Case("attention", shape, dtype, inputs, routes.attention(tokens, dtype))
    return _product(case, tokens, 2 * heads * visible * dim)


def linear(rows: int, depth: int, outputs: int, dtype: torch.dtype) -> Case:
    def inputs() -> Inputs:
        return dict(x=_normal(dtype, rows, depth), weight=_normal(dtype, outputs, depth, scale=0.02))

    case = Case("linear", f"{rows} x {depth} x {outputs}", dtype, inputs, routes.linear(dtype))
    return _product(case, rows, rows * depth * outputs)


def quantized_matmul(rows: int, depth: int, outputs: int, dtype: torch.dtype) -> Case:
    def inputs() -> Inputs:
        a = torch.randint(-128, 128, (rows, depth), dtype=dtype) if dtype == torch.int8 else _normal(dtype, rows, depth)
        weight = torch.randint(-128, 128, (outputs, depth), dtype=torch.int8)
        return dict(a=a, b=weight.T, b_scale=(1 + torch.rand(1, outputs)) / 8192)

    case = Case("quantized_matmul", f"{rows} x {depth} x {outputs}", dtype, inputs, routes.quantized_matmul(dtype))
    return _product(case, rows, rows * depth * outputs)


@lru_cache(maxsize=4)
def _quantized_weight(depth: int, outputs: int, bits: int) -> kc.QuantizedWeight:
    return kc.quantize(_normal(torch.float32, outputs, depth, scale=0.02), bits)


def quantized_linear(rows: int, depth: int, outputs: int, dtype: torch.dtype, bits: int, quantize_input: bool) -> Case:
    def inputs() -> Inputs:
        weight = _quantized_weight(depth, outputs, bits)
        return dict(x=_normal(dtype, rows, depth), weight=weight, quantize_input=quantize_input)

    shape = f"{rows} x {depth} x {outputs}, int{bits}" + ", int8 input" * quantize_input
    case = Case("quantized_linear", shape, dtype, inputs, routes.quantized_linear(bits, quantize_input, dtype))
    return _product(case, rows, rows * depth * outputs)


def _product(case: Case, rows: int, multiply_adds: int) -> Case:
    """One row is bound by reading the weight or the cache, and many by arithmetic."""
    return replace(case, limit="read" if rows == 1 else "arithmetic", cold=rows == 1, multiply_adds=multiply_adds)


def _row_wise_cases(phase: str, dtype: torch.dtype) -> Iterator[Case]:
    """Llama 2 7B's sizes. In prefill, softmax is over the scores of its 32 heads."""
    tokens = {"decode": 1, "prefill": PREFILL, "large": 4096}[phase]
    inner, vocabulary = (4096, 4096) if phase == "large" else (11_008, 32_000)
    for op in ("rms_norm", "add_rms_norm", "layer_norm"):
        yield row_wise(op, tokens, 4096, dtype)
    yield row_wise("softmax", *((32 * tokens, tokens) if phase == "prefill" else (tokens, vocabulary)), dtype)
    for activation in ("silu",) if phase == "large" else ("silu", "gelu", "gelu_tanh"):
        yield row_wise("gated_activation", tokens, inner, dtype, activation)
    yield rope(tokens, 128, dtype)
    yield row_wise("cross_entropy", tokens, vocabulary, dtype)


def _product_cases(phase: str, dtype: torch.dtype) -> Iterator[Case]:
    """Llama 3 8B's attention; its query projection in decoding, and Llama 3.2 1B's in prefill."""
    tokens, keys, width = (1, 4096, 4096) if phase == "decode" else (PREFILL, PREFILL, 2048)
    yield quantized_matmul(tokens, width, width, dtype)
    if dtype == torch.int8:
        return
    yield attention(tokens, keys, dtype)
    yield linear(tokens, width, width, dtype)
    for bits in (8, 4):
        for quantize_input in (False, True):
            yield quantized_linear(tokens, width, width, dtype, bits, quantize_input)


def _all_cases() -> Iterator[Case]:
    for phase in PHASES:
        cases = [case for dtype in FLOATS for case in _row_wise_cases(phase, dtype)]
        if phase != "large":
            cases += [case for dtype in (*FLOATS, torch.int8) for case in _product_cases(phase, dtype)]
        yield from (replace(case, phase=phase) for case in cases)


CASES = sorted(_all_cases(), key=lambda case: (OPS.index(case.op), PHASES.index(case.phase), case.shape))
