"""A small call in the likeness of a user's: the same dtypes, options, alignments and kinds of stride."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import kernel_core as kc

from ._buffers import Buffer, Codes, Sizes

_NORM = "norm norm_weight:i norm_bias:i eps offset quantize_input"
# The parameters that the kernels take, with a letter for each of a tensor's last axes. Capitals keep their size,
# except that h (heads), H and G (the features of all heads and key heads) follow g (key heads).
_PARAMETERS = {
    "rms_norm": "x:ni weight:i eps offset",
    "add_rms_norm": "x:ni residual:ni weight:i eps offset",
    "layer_norm": "x:ni weight:i bias:i eps",
    "softmax": "x:ni dim",
    "gated_activation": "gate:ni up:ni activation",
    "rope": "x:nD cos:nP sin:nP interleaved",
    "cross_entropy": "logits:ni target:n ignore_index reduction",
    "linear_cross_entropy": "x:tp weight:op target:t bias:o ignore_index reduction softcap",
    "quantized_matmul": "a:ri b:io a_scale:ri a_zero:ri b_scale:io b_zero:io",
    "quantized_linear": "x:ri weight:oi bias:o quantize_input",
    "linear_add": "x:ri weight:oi residual:ro bias:o quantize_input",
    "norm_linear": f"x:ri weight:oi bias:o gate_weight:oi gate_bias:o activation {_NORM}",
    "norm_qkv": f"x:ri q_weight:oi k_weight:pi v_weight:qi q_bias:o k_bias:p v_bias:q {_NORM}",
    "attention": "q:bhsD k:bgkD v:bgkV mask:bhsk causal scale window softcap",
    "cached_attention": "q:bhsD k:bgsD v:bgsD keys:bgkD values:bgkD cos:bsP sin:bsP mask:bhsk causal scale softcap "
    "interleaved q_norm:D k_norm:D eps offset",
    "attention_block": "x:bsj norm_weight:j q_weight:Hj k_weight:Gj v_weight:Gj o_weight:jH cos:bsP sin:bsP keys:bgkD "
    "values:bgkD mask:bhsk q_bias:H k_bias:G v_bias:G o_bias:j q_norm:D k_norm:D eps scale window quantize_input",
    "mlp_block": "x:rj norm_weight:j gate_weight:lj up_weight:lj down_weight:jl eps activation quantize_input",
}
AXES = {op: dict(each.partition(":")[::2] for each in text.split()) for op, text in _PARAMETERS.items()}

# What an axis is cut to at first: enough for more than one tile or step. Other axes get 3.
_FIRST_SIZES = {"i": 3072, "j": 768, "l": 768, "k": 768, "n": 16, "t": 48, "g": 2, **dict.fromkeys("opqrs", 192)}
_WINDOW = 100
_IGNORED = 127
# Values with which an option shows in the result. No binary depends on them.
_TELLING = {"softcap": 2.0, "ignore_index": _IGNORED, "quantize_input": False}


def shrunk(op: str, given: dict[str, Any], suits: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    """Cuts one axis after another, as far as the call still `suits`."""
    given = given | {name: value for name, value in _TELLING.items() if given.get(name) is not None}
    names = {name: _axes(AXES[op][name], each) for name, each in given.items() if isinstance(each, (Buffer, Codes))}
    whole: dict[str, int] = {}
    for name, axes in names.items():
        whole |= {axis: max(size, whole.get(axis, 0)) for axis, size in zip(axes, given[name].shape, strict=True)}
    is_prompt = whole.get("k") == whole.get("s")
    if _WINDOW < (given.get("window") or 0) < whole.get("k", 0):
        given["window"] = _WINDOW

    def call(sizes: dict[str, int]) -> dict[str, Any]:
        if "k" in sizes:
            heads = {axis: whole[axis] * sizes["g"] // max(whole["g"], 1) for axis in "hHG" if axis in whole}
            sizes = sizes | heads | dict(k=sizes["s" if is_prompt else "k"])
        return given | {name: _resized(given[name], [sizes[axis] for axis in axes]) for name, axes in names.items()}

    sizes = whole
    for axis, size in whole.items():
        if size > 1 and axis != "h" and not axis.isupper():
            least = sizes["s"] if axis == "k" and size >= whole["s"] else 0  # a cache holds the new tokens
            smaller = (sizes | {axis: each} for each in _sizes_to_try(axis, size) if each >= least)
            sizes = next((each for each in smaller if suits(call(each))), sizes)
    return call(sizes)


def _axes(letters: str, tensor: Buffer | Codes) -> list[str]:
    """Axes ahead of the letters are named by their distance from the end."""
    rank = len(tensor.shape)
    return [letters[-place] if place <= len(letters) else f"-{place}" for place in range(rank, 0, -1)]


def _sizes_to_try(axis: str, size: int) -> Iterator[int]:
    """Each is a multiple of 16 only if `size` is, since Triton compiles for that."""
    most = _FIRST_SIZES.get(axis, 3)
    if axis == "k":  # a cache is going to grow, and its binary to stay
        yield most + size % 16
    while most < size:
        yield most if most < 16 else min(size, most + size % 16)
        most = 16 if most < 16 else 48 if most == 16 else 2 * most


def _resized(tensor: Buffer | Codes, sizes: list[int]) -> Buffer | Codes:
    shape = tuple(old if old <= 1 else new for old, new in zip(tensor.shape, sizes, strict=True))
    if isinstance(tensor, Codes):
        return replace(tensor, shape=(shape[0], shape[1]))
    return tensor if shape == tensor.shape else replace(tensor, shape=shape, strides=_strides_like(tensor, shape))


def _strides_like(tensor: Buffer, shape: Sizes) -> Sizes:
    """The same order of axes. One that follows another without a gap still does; a gap keeps its remainder by 16."""
    strides = [min(each, 16 + each % 16) for each in tensor.strides]
    moving = sorted((stride, axis) for axis, stride in enumerate(tensor.strides) if stride and shape[axis] > 1)
    for (inner_stride, inner), (stride, axis) in pairwise(moving):
        reach = strides[inner] * shape[inner]
        is_dense = stride == inner_stride * tensor.shape[inner]
        strides[axis] = reach if is_dense else reach + 1 + (stride - reach - 1) % 16
    return tuple(strides)


class Draw:
    """Seeded values. Torch's own random state is left alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator("cpu").manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def _integers(self, low: int, high: int, count: int) -> Tensor:
        return torch.randint(low, high, (count,), generator=self._generator, device="cpu")

    def call(self, probe: dict[str, Any], device: torch.device) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its arguments on the CPU, and copies on the device that lie as the buffers say."""
        ours, theirs = dict(probe), dict(probe)
        for name, each in probe.items():
            if isinstance(each, Codes):
                values = self.normal(*each.shape) * max(each.shape[1], 1) ** -0.5
                ours[name] = weight = kc.quantize(values, each.bits, each.group_size)
                parts = {part: getattr(weight, part) for part in ("codes", "scales")}
                placed = {n: _placed(v, getattr(each, n), device).view(v.shape) for n, v in parts.items()}
                theirs[name] = replace(weight, **placed)  # type: ignore[arg-type]
            elif isinstance(each, Buffer):
                memory = self._memory(name, each, probe).to(each.dtype)
                ours[name] = memory.as_strided(each.shape, each.strides)
                theirs[name] = _placed(memory, each, device).as_strided(each.shape, each.strides).detach()
                theirs[name].requires_grad_(each.requires_grad)
        return ours, theirs

    def _memory(self, name: str, like: Buffer, probe: dict[str, Any]) -> Tensor:
        count = like.span()
        if name == "target":
            classes = probe["logits"].shape[1] if "logits" in probe else probe["weight"].shape[0]
            labels = self._integers(0, min(max(classes, 1), torch.iinfo(like.dtype).max), count)
            labels[1::4] = _IGNORED
            return labels
        if like.dtype == torch.bool:
            return self._integers(0, 4, count) > 0
        if not like.dtype.is_floating_point:
            return self._integers(-128, 128, count)
        is_matrix = name.endswith("weight") and len(like.shape) == 2
        return self.normal(count) * (max(like.shape[1], 1) ** -0.5 if is_matrix else 1.0)


def _placed(values: Tensor, like: Buffer, device: torch.device) -> Tensor:
    """Flat, and as far from a multiple of 16 bytes as the user's tensor."""
    lead = like.misalignment // values.itemsize
    return values.new_empty(lead + values.numel(), device=device)[lead:].copy_(values.flatten())
