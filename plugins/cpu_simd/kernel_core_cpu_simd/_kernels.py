"""The limits of each native kernel, joined with the variants that the binary holds."""

import platform
from math import gcd
from typing import Any, NoReturn

import torch

import kernel_core as kc

from ._gradients import GRADIENTS
from ._native import variants
from ._torch_routes import TORCH_ROUTES

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_OF_ONE_INPUT = ("q_weight", "k_weight", "v_weight", "weight", "gate_weight", "up_weight")


def _parameters_leave_the_sum(call: kc.Call) -> str | None:
    for name, depth_axis in (("a_scale", -1), ("a_zero", -1), ("b_scale", -2), ("b_zero", -2)):
        if call[name] is not None and (1, 1, *call[name].shape)[depth_axis] != 1:
            return f"{name} varies along K, and the kernel takes one for each row of a or column of b"
    return None


def _rounding_for(weight: Any) -> tuple[int, int] | None:
    """The bits of a quantized weight, and how many inputs share a scale."""
    return None if isinstance(weight, kc.TensorSpec) else (weight.bits, gcd(weight.group_size, 32))


def _block_suits(call: kc.Call) -> str | None:
    return "x has no features" if call["x"].shape[-1] == 0 else _products_suit(call)


def _products_suit(call: kc.Call) -> str | None:
    if call.get("quantize_input"):
        weights = [call.get(name) for name in _OF_ONE_INPUT]
        forms = {_rounding_for(weight) for weight in weights if weight is not None}
        if len(forms) > 1:
            return "the weights that share its input are not quantized alike, so the input could not be rounded"
    for name, weight in call.items():
        if name.endswith("weight") and not name.endswith("norm_weight") and isinstance(weight, kc.TensorSpec):
            product = kc.Call("linear", dict(x=call["x"], weight=weight, bias=None), call.device)
            if TORCH_ROUTES["linear"][0].accepts(product) is None:  # type: ignore[misc]
                return "torch's matrix product is faster for many rows of a dense weight"
    return None


# One line for each file in csrc/kernels: the op, and keyword arguments of kc.Kernel.
_LIMITS: dict[str, dict[str, Any]] = {
    "add_rms_norm": dict(dtypes=_FLOATS),
    "attention": dict(dtypes=_FLOATS),
    "attention_block": dict(dtypes=_FLOATS, accepts=_block_suits),
    "cached_attention": dict(dtypes=_FLOATS),
    "cross_entropy": dict(dtypes=_FLOATS),
    "experts": dict(dtypes=_FLOATS),
    "feed_forward": dict(dtypes=_FLOATS, accepts=_block_suits),
    "gated_activation": dict(dtypes=_FLOATS),
    "layer_norm": dict(dtypes=_FLOATS),
    "linear": dict(dtypes=_FLOATS),
    "linear_add": dict(dtypes=_FLOATS, accepts=_products_suit),
    "linear_cross_entropy": dict(dtypes=_FLOATS),
    "low_rank_add": dict(dtypes=_FLOATS, accepts=_products_suit),
    "mlp_block": dict(dtypes=_FLOATS, accepts=_block_suits),
    "norm_linear": dict(dtypes=_FLOATS, accepts=_products_suit),
    "norm_qkv": dict(dtypes=_FLOATS, accepts=_products_suit),
    "quantized_linear": dict(dtypes=_FLOATS),
    "quantized_matmul": dict(dtypes={"a": (torch.int8, *_FLOATS)}, accepts=_parameters_leave_the_sum),
    "rms_norm": dict(dtypes=_FLOATS),
    "rope": dict(dtypes=_FLOATS),
    "softmax": dict(dtypes=_FLOATS),
}


def kernels_for(op: str) -> list[kc.Kernel]:
    if op not in _LIMITS:
        return []
    kernels = [_kernel(op, variant, features.split()) for name, variant, features, _ in variants if name == op]
    return [*(kernels or [_not_built(op)]), *TORCH_ROUTES.get(op, ())]


def _kernel(op: str, variant: str, features: list[str]) -> kc.Kernel:
    natives = {name: fn for name, built, _, fn in variants if built == variant}
    gradient = GRADIENTS[op](natives) if op in GRADIENTS else None
    # Each instruction set extends the one below it, so the variant that needs the most features is the widest.
    rank = len(features)
    return kc.Kernel(op, natives[op], name=variant, features=features, priority=rank, gradient=gradient, **_LIMITS[op])


def _not_built(op: str) -> kc.Kernel:
    """A kernel that declines everything, so that the fallback has a reason to show."""
    reason = f"no kernel for this architecture ({platform.machine()})"

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise kc.KernelUnavailable(reason)

    return kc.Kernel(op, refuse, name="none", accepts=lambda call: reason)
