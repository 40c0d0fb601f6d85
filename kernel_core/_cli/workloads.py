"""What `bench` runs: calls from real models, and valid random data for a typed call."""

import os
from math import prod
from typing import Any

import torch

from .._errors import ArgumentError, BackendError
from .._frozen import freeze
from .._ops.arguments import Arguments, items, map_items, tensors
from .._ops.builtin.experts import expert_count
from .._ops.op import Op
from .._ops.samples import Inputs
from .._quantized import QuantizedWeight, quantize
from .._specs import MAX_ALIGNMENT, QuantizedSpec, TensorSpec, dtype_name
from .._torch import span

# By op, then by where the shapes come from. Prefill is 512 tokens, or fewer where float64 would be slow to verify.
MODEL_CALLS = {
    "rms_norm": {"Llama-3-8B prefill": "512x4096 weight=4096"},
    "add_rms_norm": {"Llama-3-8B prefill": "512x4096 512x4096 weight=4096"},
    "layer_norm": {"GPT-2 prefill": "512x768 weight=768 bias=768"},
    "softmax": {"Llama-3 vocabulary": "16x128256"},
    "gated_activation": {"Llama-3-8B prefill": "128x14336 128x14336"},
    "rope": {"Llama-3-8B prefill": "1x32x512x128 cos=512x64 sin=512x64"},
    "attention": {
        "Llama-3-8B decode": "1x32x1x128 1x8x2048x128 1x8x2048x128 causal=true",
        "SmolLM2-135M prefill": "1x9x512x64 1x3x512x64 1x3x512x64 causal=true",
    },
    "linear": {"Llama-3-8B decode": "1x4096 weight=4096x4096", "SmolLM2-135M prefill": "512x576 weight=1536x576"},
    "cross_entropy": {"Llama-3 vocabulary": "16x128256 target=16"},
    "linear_cross_entropy": {"SmolLM2-135M head": "128x576 49152x576 target=128"},
    "quantized_matmul": {"BERT prefill": "128x768:int8 768x3072:int8 a_scale=128x1 b_scale=1x3072"},
    "quantized_linear": {
        "Llama-3-8B decode": "1x4096 weight=4096x4096:int4",
        "SmolLM2-135M prefill": "512x576 weight=1536x576:int8",
    },
    "experts": {
        "OLMoE-1B-7B decode, of 8 experts": "1x2048 16384x2048:int8 16384x1024:int8 1x8:int64 1x8 quantize_input=true",
        "Granite-3-1B prefill, of 8 experts": "128x1024 8192x1024:int8 8192x512:int8 128x2:int64 128x2 "
        "quantize_input=true",
    },
    "attention_block": {
        "SmolLM2-135M decode": "1x1x576 576 576x576:int8 192x576:int8 192x576:int8 576x576:int8 1x1x32 1x1x32 "
        "1x3x512x64 1x3x512x64 quantize_input=true"
    },
    "mlp_block": {"SmolLM2-135M decode": "1x576 576 1536x576:int8 1536x576:int8 576x1536:int8 quantize_input=true"},
    "cached_attention": {"GPT-2 decode": "1x12x1x64 1x12x1x64 1x12x1x64 1x12x512x64 1x12x512x64"},
    "feed_forward": {"BERT-base, 128 tokens": "128x768 3072x768:int8 768x3072:int8 post_norm=true quantize_input=true"},
    "norm_linear": {"GPT-2 decode": "1x768 3072x768:int8 3072 norm=layer activation=gelu_tanh quantize_input=true"},
    "norm_qkv": {"Gemma-3-270M decode": "1x640 1024x640:int8 256x640:int8 256x640:int8 quantize_input=true"},
    "linear_add": {"GPT-2 decode": "1x3072 768x3072:int8 1x768 768 quantize_input=true"},
    "low_rank_add": {"SmolLM2-135M decode, rank 16": "1x576 16x576 576x16 1x576"},
}

# Verifying holds float64 copies of the inputs and outputs, the reference's temporaries and the allowed errors.
_BYTES_PER_ELEMENT = 40


def bytes_in(arguments: Arguments) -> int:
    """Each element counts once, however often the strides repeat it."""
    given = tensors(arguments, packed=True)
    return sum(min(each.numel(), span(each.shape, each.stride())) * each.itemsize for _, each in given)


def check_present(device: torch.device) -> None:
    kind = torch.accelerator.current_accelerator()
    here = [f"{kind.type}:{index}" for index in range(torch.accelerator.device_count())] if kind else []
    if device.type != "cpu" and f"{device.type}:{device.index or 0}" not in here:
        raise BackendError(
            f"cannot time anything on {device}: the devices here are {', '.join(['cpu', *here])}. "
            "`kernel-core explain --assume` answers for hardware that is absent."
        )


def check_feasible(op: Op, specs: Arguments) -> None:
    """Refuse a call that breaks the contract, or whose data cannot be made here, before anything is allocated."""
    checked = op.checked(op.bind((), specs))
    elements = sum(prod(shape) for shape, _ in op.outputs(checked)) if op.outputs else 0
    for _, spec in items(checked):
        if isinstance(spec, (TensorSpec, QuantizedSpec)):
            check_present(spec.device)
            elements += max(prod(spec.shape), span(spec.shape, spec.strides) if hasattr(spec, "strides") else 0)
        if getattr(spec, "pinned", False) and not torch.accelerator.is_available():
            raise BackendError("cannot pin memory: there is no accelerator here")
    if op.name == "attention":  # its reference holds every score
        elements += prod(checked["q"].shape[:3]) * checked["k"].shape[2]
    needed = elements * _BYTES_PER_ELEMENT
    if hasattr(os, "sysconf") and needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ArgumentError(
            f"{op.name}: verifying this call in float64 needs about {needed / 1e9:,.0f} GB of memory, and this machine "
            f"has {memory / 1e9:,.0f} GB. Choose smaller shapes."
        )


def random_arguments(op: Op, specs: Arguments) -> Arguments:
    """Seeded data in the place of each spec, with its strides, alignment and device."""
    t = Inputs(torch.float32)

    def made(name: str, spec: Any) -> Any:
        if isinstance(spec, QuantizedSpec):
            weight = t(*spec.shape, scale=max(spec.shape[1], 1) ** -0.5)
            return quantize(weight, spec.bits, spec.group_size).to(spec.device)
        if not isinstance(spec, TensorSpec):
            return spec
        offset = spec.alignment % MAX_ALIGNMENT // spec.dtype.itemsize
        flat = _values(t, op, specs, name, offset + span(spec.shape, spec.strides), spec).to(spec.device)
        flat = flat.pin_memory() if spec.pinned else flat
        return flat.as_strided(spec.shape, spec.strides, offset).detach().requires_grad_(spec.requires_grad)

    return map_items(
        specs, lambda name, spec: freeze(made(name, spec)) if getattr(spec, "frozen", False) else made(name, spec)
    )


def _values(t: Inputs, op: Op, specs: Arguments, name: str, count: int, spec: TensorSpec) -> torch.Tensor:
    dtype = spec.dtype
    if dtype == torch.bool:
        return t.mask(count)
    if op.name in ("cross_entropy", "linear_cross_entropy") and name == "target":
        classes = specs["logits"].shape[1] if "logits" in specs else specs["weight"].shape[0]
        return t.integers(0, max(min(classes, torch.iinfo(dtype).max), 1), count, dtype=dtype)
    if op.name == "experts" and name == "indices":  # in turn, since a row's experts differ
        return (torch.arange(count) % max(min(expert_count(specs), torch.iinfo(dtype).max), 1)).to(dtype)
    if dtype == torch.int8:
        return t.int8(count)
    if dtype in (torch.uint8, torch.int16, torch.int32, torch.int64):
        return t.integers(0, 2, count, dtype=dtype)  # they may be indices, whose range no signature tells
    if not (dtype.is_floating_point or dtype.is_complex):
        raise ArgumentError(f"{op.name}: argument '{name}': cannot make random values of {dtype_name(dtype)}")
    if op.name == "rope" and name != "x":
        return t(count, scale=3).cos().to(dtype)
    if op.name == "quantized_matmul" and name.endswith("_scale"):
        return t(count, scale=0.002, mean=0.02, dtype=dtype)
    is_matrix = op.name in ("linear", "linear_cross_entropy", "experts") and name in ("weight", "gate_up", "down")
    scale = max(spec.shape[-1], 1) ** -0.5 if is_matrix else 1.0
    return t(count, scale=scale, dtype=dtype)


def largest_sample(op: Op, dtype: torch.dtype) -> str | None:
    """For an op that a plugin defines, the name of the sample that says most about speed."""
    return max(op.samples, key=lambda name: bytes_in(op.samples[name](Inputs(dtype))), default=None)


def sample_arguments(op: Op, name: str, dtype: torch.dtype, device: torch.device) -> Arguments:
    def moved(_: str, value: Any) -> Any:
        return value.to(device) if isinstance(value, (torch.Tensor, QuantizedWeight)) else value

    return map_items(op.samples[name](Inputs(dtype)), moved)
