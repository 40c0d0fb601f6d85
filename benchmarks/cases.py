"""What is measured: each op's inputs at a real model's shapes, and the ways to compute it in plain torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

# Llama 2 7B
WIDTH, INNER, HEADS, HEAD_DIM = 4096, 11008, 32, 128
PHASES = {"decode": 1, "prefill": 512}  # tokens in a call
EPS = 1e-6

Inputs = dict[str, Tensor]
Route = Callable[..., object]


@dataclass(frozen=True)
class Case:
    op: str
    phase: str
    shape: str
    inputs: Callable[[torch.dtype], Inputs]  # the op's keyword arguments
    routes: Mapping[str, Route]  # take the same arguments. The fastest stands for eager torch; the first is compiled
    copied: str  # the argument whose plain copy is timed for scale
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)


def _normal(dtype: torch.dtype, **shapes: tuple[int, ...]) -> Inputs:
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def _rms_norm_in_place(x: Tensor, weight: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (x * norm.square_().div_(x.shape[-1]).add_(EPS).rsqrt_()).mul_(weight).to(x.dtype)


def _add_then(norm: Callable[[Tensor, Tensor], Tensor]) -> Route:
    def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        s = x + residual
        return norm(s, weight), s

    return add_rms_norm


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


def _rope_inputs(tokens: int, dtype: torch.dtype) -> Inputs:
    angles = torch.arange(100, 100 + tokens)[:, None] / 10_000 ** (torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    return _normal(dtype, x=(1, HEADS, tokens, HEAD_DIM)) | dict(cos=angles.cos().to(dtype), sin=angles.sin().to(dtype))


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _rope_in_place(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    out = torch.empty_like(x)
    (a, b), (first, second) = x.chunk(2, -1), out.chunk(2, -1)
    torch.mul(a, cos, out=first).addcmul_(b, sin, value=-1)
    torch.mul(b, cos, out=second).addcmul_(a, sin)
    return out


def _matmul_inputs(tokens: int, dtype: torch.dtype) -> Inputs:
    def matrix(rows: int, kind: torch.dtype) -> Tensor:
        return torch.randint(-128, 128, (rows, WIDTH), dtype=kind)

    a = matrix(tokens, dtype) if dtype == torch.int8 else torch.randn(tokens, WIDTH).to(dtype)
    return dict(a=a, b=matrix(WIDTH, torch.int8), b_scale=(1 + torch.rand(1, WIDTH)) / 8192)


def _matmul_widened(a: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    return (a.float() @ b.float()).mul_(b_scale)


def _matmul_int8(a: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    return torch._int_mm(a, b) * b_scale


def _cases(phase: str, tokens: int) -> list[Case]:
    rows, inner = (tokens, WIDTH), (tokens, INNER)
    matmul_shape, matmul_inputs = f"{tokens} x {WIDTH} x {WIDTH}", partial(_matmul_inputs, tokens)
    return [
        Case(
            "rms_norm",
            phase,
            f"{tokens} x {WIDTH}",
            partial(_normal, x=rows, weight=(WIDTH,)),
            {"F.rms_norm": _rms_norm, "in place": _rms_norm_in_place},
            copied="x",
        ),
        Case(
            "add_rms_norm",
            phase,
            f"{tokens} x {WIDTH}",
            partial(_normal, x=rows, residual=rows, weight=(WIDTH,)),
            {"F.rms_norm": _add_then(_rms_norm), "in place": _add_then(_rms_norm_in_place)},
            copied="x",
        ),
        Case(
            "gated_activation",
            phase,
            f"{tokens} x {INNER}",
            partial(_normal, gate=inner, up=inner),
            {"F.silu": _swiglu},
            copied="gate",
        ),
        Case(
            "rope",
            phase,
            f"{HEADS} x {tokens} x {HEAD_DIM}",
            partial(_rope_inputs, tokens),
            {"cat": _rope, "in place": _rope_in_place},
            copied="x",
        ),
        Case("quantized_matmul", phase, matmul_shape, matmul_inputs, {"widened": _matmul_widened}, copied="b"),
        Case(
            "quantized_matmul",
            phase,
            matmul_shape,
            matmul_inputs,
            {"_int_mm": _matmul_int8, "widened": _matmul_widened},
            copied="b",
            dtypes=(torch.int8,),
        ),
    ]


CASES = sorted((case for phase, tokens in PHASES.items() for case in _cases(phase, tokens)), key=lambda case: case.op)
