"""The calls that real models make, as specs: what is explained, compiled and timed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import kernel_core as kc


@dataclass(frozen=True)
class Model:
    name: str
    width: int
    inner: int
    heads: int
    key_heads: int
    dim: int
    vocabulary: int
    activation: str = "silu"
    window: int | None = None
    softcap: float | None = None


LLAMA_2 = Model("Llama-2-7B", 4096, 11_008, 32, 32, 128, 32_000)
LLAMA_3 = Model("Llama-3-8B", 4096, 14_336, 32, 8, 128, 128_256)
LLAMA_70B = Model("Llama-3-70B", 8192, 28_672, 64, 8, 128, 128_256)
GEMMA_2 = Model("Gemma-2-9B", 3584, 14_336, 16, 8, 256, 256_000, "gelu_tanh", 4096, 50.0)
PHI_3 = Model("Phi-3-mini", 3072, 8192, 32, 32, 96, 32_064, window=2047)
SMOL = Model("SmolLM2-135M", 576, 1536, 9, 3, 64, 49_152)
GPT_2 = Model("GPT-2", 768, 3072, 12, 12, 64, 50_257, "gelu")
MODELS = (LLAMA_2, LLAMA_3, LLAMA_70B, GEMMA_2, PHI_3, SMOL, GPT_2)

ROW_WISE = (
    "rms_norm",
    "add_rms_norm",
    "layer_norm",
    "softmax",
    "gated_activation",
    "rope",
    "cross_entropy",
)
WITH_A_BACKWARD_KERNEL = (*ROW_WISE, "quantized_linear", "linear_cross_entropy")


@dataclass(frozen=True)
class Workload:
    op: str
    label: str
    specs: dict[str, Any]


def workloads(
    model: Model, dtype: torch.dtype, tokens: int, keys: int, *, training: bool = False
) -> Iterator[Workload]:
    """One step over `tokens` new tokens, of `keys` in all. In training, only the calls that have a backward pass."""
    fixed = partial(kc.TensorSpec, dtype=dtype)
    spec = partial(fixed, requires_grad=training)
    x, vector = spec((1, tokens, model.width)), spec((model.width,))
    inner, logits, table = (
        spec((1, tokens, model.inner)),
        spec((tokens, model.vocabulary)),
        fixed((tokens, model.dim // 2)),
    )
    # As a projection leaves it: heads within positions.
    q = spec(
        (1, model.heads, tokens, model.dim), (tokens * model.heads * model.dim, model.dim, model.heads * model.dim, 1)
    )
    cache = spec((1, model.key_heads, keys, model.dim))
    attending = dict(q=q, k=cache, v=cache, causal=True)

    def of(op: str, label: str = "", /, **specs: Any) -> Workload:
        return Workload(op, f"{op}{label and ' '}{label}", specs)

    yield of("rms_norm", x=x, weight=vector)
    yield of("add_rms_norm", x=x, residual=x, weight=vector)
    yield of("layer_norm", x=x, weight=vector, bias=vector)
    yield of("softmax", x=logits)
    yield of("gated_activation", gate=inner, up=inner, activation=model.activation)
    yield of("rope", x=q, cos=table, sin=table)
    target = kc.TensorSpec((tokens,), dtype=torch.int64)
    yield of("cross_entropy", logits=logits, target=target)
    yield of("linear", x=x, weight=spec((model.inner, model.width)))
    for bits in (4, 8):
        yield of("quantized_linear", f"int{bits}", x=x, weight=kc.QuantizedSpec((model.inner, model.width), bits))
    head, rows = (model.vocabulary, model.width), spec((tokens, model.width))
    if training:
        for label, weight in {"trained": spec(head), "frozen": fixed(head), "int4": kc.QuantizedSpec(head, 4)}.items():
            yield of("linear_cross_entropy", label, x=rows, weight=weight, target=target)
        yield of("attention", **attending)
        return
    if tokens == keys:  # a whole text is scored
        yield of("linear_cross_entropy", x=rows, weight=fixed(head), target=target)
    attending |= dict(window=model.window, softcap=model.softcap)
    yield of("attention", **attending)
    yield of("attention", "with a mask", **attending, mask=kc.TensorSpec((1, 1, tokens, keys), dtype=torch.bool))
    b = kc.TensorSpec((model.width, model.inner), (1, model.width), torch.int8)  # a layer's weight, transposed
    b_scale, a_scale = kc.TensorSpec((1, model.inner)), kc.TensorSpec((tokens, 1))
    a = kc.TensorSpec((tokens, model.width), dtype=torch.int8)
    yield of("quantized_matmul", "int8", a=a, b=b, a_scale=a_scale, b_scale=b_scale)
    yield of("quantized_matmul", "float", a=fixed((tokens, model.width)), b=b, b_scale=b_scale)

    new = spec(
        (1, model.key_heads, tokens, model.dim),
        (tokens * model.key_heads * model.dim, model.dim, model.key_heads * model.dim, 1),
    )
    tables = dict.fromkeys(("cos", "sin"), fixed((1, tokens, model.dim // 2)))
    caching = dict(q=q, k=new, v=new, keys=cache, values=cache, **tables, causal=True, softcap=model.softcap)
    yield of("cached_attention", **caching)
    formats: dict[str, Any] = {"dense": fixed, "int4": partial(kc.QuantizedSpec, bits=4)}
    for label, matrix in formats.items() if tokens <= 4 else ():
        queries, shared = (matrix((count * model.dim, model.width)) for count in (model.heads, model.key_heads))
        up, down = matrix((model.inner, model.width)), matrix((model.width, model.inner))
        yield of("norm_qkv", label, x=x, q_weight=queries, k_weight=shared, v_weight=shared, norm_weight=vector)
        yield of("norm_linear", label, x=x, weight=up, norm_weight=vector, activation=model.activation, gate_weight=up)
        yield of("linear_add", label, x=inner, weight=down, residual=x)
        mlp = dict(gate_weight=up, up_weight=up, down_weight=down, activation=model.activation)
        yield of("mlp_block", label, x=x, norm_weight=vector, **mlp)
        weights = dict(q_weight=queries, k_weight=shared, v_weight=shared, o_weight=matrix(queries.shape[::-1]))
        yield of("attention_block", label, x=x, norm_weight=vector, **weights, **tables, keys=cache, values=cache)


def made(specs: dict[str, Any], tensor: Callable[[str, kc.TensorSpec], torch.Tensor]) -> dict[str, Any]:
    """The call's arguments, with `tensor(name, spec)` for each tensor and for each part of a quantized weight."""

    def make(name: str, spec: Any) -> Any:
        if isinstance(spec, kc.QuantizedSpec):
            tiles, groups = -(-spec.shape[0] // 16), -(-spec.shape[1] // spec.group_size)
            codes = kc.TensorSpec((tiles, groups * spec.group_size * spec.bits // 32, 16, 4), dtype=torch.uint8)
            scales = kc.TensorSpec((tiles, groups, 16), dtype=torch.bfloat16)
            parts = tensor("codes", codes), tensor("scales", scales)
            return kc.QuantizedWeight(*parts, spec.shape, spec.bits, spec.group_size)
        return tensor(name, spec).requires_grad_(spec.requires_grad) if isinstance(spec, kc.TensorSpec) else spec

    return {name: make(name, spec) for name, spec in specs.items()}
