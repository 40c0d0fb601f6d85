"""`linear` by the vendor's library, within the op's tolerance under torch's default settings.

By default torch lets cuBLAS split a 16-bit sum and add the parts in 16 bits. Whether it does depends on the shapes, and
the setting that forbids it belongs to the whole process. So each shape is tried once, on an input that shows it.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kernel_core as kc

from ._launch import is_capturing, is_device_fault
from ._plan import Plans, by_signature
from ._reference import definition

Route = Callable[..., Tensor]

_SETTINGS = {
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
    torch.float16: "allow_fp16_reduced_precision_reduction",
}
_MOST_ROUTES = 2**16  # each is only its key, and there is one for every length of prompt that a server meets
_UNSPLIT = 32  # inputs: one step of a matrix unit
# Of inputs that are spread over the sum. They are exact in 16 bits, and their products with weights are not.
_TERMS = (171 / 128, -147 / 128, 205 / 128, -187 / 128, 133 / 128)
_routes: Plans = {}


def _planned(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Route, bool]:
    if kwargs:  # the routes have torch's own function among them, which names its parameters otherwise
        return _by_position, True
    x, *parameters = args
    if x.dtype not in _SETTINGS or any(each is not None and each.dtype != x.dtype for each in parameters):
        return definition("linear"), True
    if not x.is_contiguous():  # given strided rows, torch rounds the product before it adds the bias
        return lambda x, *rest: linear(x.contiguous(), *rest), True
    return _tried(args, kwargs) if _is_default(x.dtype) else (_as_the_user_set, True)


def _tried(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Route, bool]:
    return (_rounded_once, False) if is_capturing(args[0].device) else (_route(*args), True)


def _by_position(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return linear(x, weight, bias)


linear: Any = by_signature(_planned, _routes, _MOST_ROUTES)
linear.__signature__ = inspect.signature(_by_position)
_by_default = by_signature(_tried, {}, _MOST_ROUTES)


def for_one_signature() -> Route:
    """`linear` for a plan, which need not look its route up again."""
    route: Route | None = None

    def run(*args: Any) -> Any:
        nonlocal route
        if route is not None:
            return route(*args)
        out, route = linear(*args), _routes.get(kc.signature_of(args, {}))
        return out

    return run


def _is_default(dtype: torch.dtype) -> bool:
    settings = torch.backends.cuda.matmul
    return getattr(settings, _SETTINGS[dtype]) and not (dtype == torch.float16 and settings.allow_fp16_accumulation)


def _as_the_user_set(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Torch has been told to add in float32, or else to accumulate in float16. That may be changed back."""
    if _is_default(x.dtype):
        return _by_default(x, weight, bias)
    return F.linear(x, weight, bias) if x.ndim > 1 else F.linear(x[None], weight, bias)[0]  # one rounding with a bias


def _route(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Route:
    """The cheapest that keeps a sum in float32. It uses the call's own weight, since another might not fit."""
    inputs, eps = x.shape[-1], torch.finfo(x.dtype).eps
    if not (x.numel() and weight.numel()) or (inputs <= _UNSPLIT and bias is None):
        return F.linear
    with torch.no_grad():
        lead = x.data_ptr() % 16 // x.itemsize
        probe = x.new_zeros(lead + x.numel())[lead:].view(x.shape)
        places = {(inputs - 1) * index // (len(_TERMS) - 1): term for index, term in enumerate(_TERMS)}
        for place, term in places.items():
            probe[..., place] = term
        terms = torch.stack([weight[:, place].float() * term for place, term in places.items()])
        terms = terms if bias is None else torch.cat([terms, bias.float()[None]])
        true = terms.sum(0)
        # One rounding, which may be to a subnormal number, after a few steps of float32 arithmetic.
        allowed = eps / 2 * true.abs() + eps * torch.finfo(x.dtype).tiny + 2.0**-20 * terms.abs().sum(0)
        # Weights of zero, say, would hide a rounding.
        shows = ((terms.to(x.dtype).sum(0, dtype=torch.float32).to(x.dtype) - true).abs() > allowed).sum() >= 4
        if shows:
            rows = F.linear(probe, weight, bias).view(-1, len(weight))
            if ((torch.stack(rows.aminmax(dim=0)) - true).abs() <= allowed).all():
                return F.linear
        try:
            _rounded_once(probe, weight, bias)
        except RuntimeError as error:  # older cards have no such product
            if is_device_fault(error):
                raise
            return _in_float32
        return _rounded_once


def _in_float32(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


def _rounded_once(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The library gives float32, so it has no cause to round a part of a sum."""
    rows = x.view(-1, x.shape[-1])
    is_trained = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    sums = _WideProduct.apply(rows, weight) if is_trained else _wide_product(rows, weight)  # type: ignore[no-untyped-call]
    out: Tensor = (sums if bias is None else sums + bias).view(*x.shape[:-1], -1).to(x.dtype)
    return out


def _wide_product(rows: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(rows, weight.T, out_dtype=torch.float32)


def multiply_into(out: Tensor, left: Tensor, right: Tensor, factor: Tensor | float | None, exact: bool) -> None:
    """`left @ right * factor`, summed in float32. Without a factor, `out` is float32. `exact` rules TF32 out."""
    sums = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    if left.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
        left, right = left.float(), right.float()  # torch then refuses to give their product in float32
    if left.dtype != torch.float32:
        torch.mm(left, right, out_dtype=torch.float32, out=sums)
    elif exact:
        sums.copy_(left.double() @ right.double())
    else:
        torch.mm(left, right, out=sums)
    if factor is not None:
        torch.mul(sums, factor, out=out)


class _WideProduct(torch.autograd.Function):
    """Torch has no derivative for that product."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.dtype = rows.dtype
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        return _wide_product(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (rows, weight), grad = ctx.saved_tensors, grad.to(ctx.dtype)
        return None if weight is None else grad @ weight, None if rows is None else grad.T @ rows
