"""A random Llama: Transformers' where `kernelize` supports the installed version, and else the plain one."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import kernel_core as kc

from .models import Model
from .plain_decoder import PlainDecoder

_SMALLEST = Model("smallest", 32, 32, 1, 1, 32, 32)


def random_decoder(shape: Model, layers: int, device: torch.device) -> tuple[nn.Module, str]:
    """The model in bfloat16, and whose code it is."""
    build: Callable[[Model, int], nn.Module]
    if problem := _why_not_transformers():
        build, source = PlainDecoder, f"a plain torch decoder, for want of a supported Transformers ({problem})"
    else:
        build, source = _llama, f"Llama of Transformers {sys.modules['transformers'].__version__}"
    torch.manual_seed(0)
    with device:
        model = build(shape, layers).eval().requires_grad_(False)
    # Each product keeps its input's size, and no gain is 1, so that every op's result shows in the logits.
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(std=1.0 if "embed_tokens" in name else weight.shape[1] ** -0.5)
        weight.data = weight.data.bfloat16()  # not the whole model, whose rotary frequencies stay in float32
    return model, source


def _why_not_transformers() -> str | None:
    try:
        probe = _llama(_SMALLEST, 1)
    except Exception as error:  # an install that does not fit its neighbours may raise anything
        return f"{type(error).__name__}: {error}"
    try:
        kc.kernelize(probe, quantize="int8")  # it refuses a version that it does not support
    except kc.ArgumentError as error:
        return str(error)
    return None


def _llama(shape: Model, layers: int) -> nn.Module:
    import transformers

    sizes: dict[str, Any] = dict(hidden_size=shape.width, intermediate_size=shape.inner, vocab_size=shape.vocabulary)
    sizes |= dict(num_attention_heads=shape.heads, num_key_value_heads=shape.key_heads, head_dim=shape.dim)
    model: nn.Module = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes))
    return model


def with_weights(model: nn.Module, weight: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """A copy that holds `weight(name, parameter)` for each parameter, and so need take no memory of its own."""
    given = {id(each): nn.Parameter(weight(name, each), False) for name, each in model.named_parameters()}
    return copy.deepcopy(model, given)


def step(model: nn.Module, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
    """The logits, and the cache for the next step. A prompt's is None."""
    if not hasattr(model, "config"):
        logits, cache = model(ids, cache)
        return logits, cache
    out = model(ids, None, None, cache, use_cache=True)  # by position, since versions differ in the cache's name
    return out[0], out[1]
