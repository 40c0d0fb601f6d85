"""RMS norms and layer norms, whatever their class calls itself."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._errors import ArgumentError
from .._layers.replacement import Mismatch, Recipe, Replacement
from .._torch import ORDINARY_TYPES, any_autocast
from ..stored import stored
from .probes import WIDTH, agree, noise, rows_of_every_size, same_gradients, same_in_training, stand_in

_SIZES = (1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 30.0, 3000.0)


@stored
@dataclass(frozen=True)
class NormForm:
    """`weight` and `bias` name parameters. `eps` names an attribute, or is the number that the code holds."""

    centred: bool
    weight: str | None
    bias: str | None
    eps: str | float
    offset: float = 0.0
    trains: bool = True


@stored
class Norm(Replacement):
    kind = "norm"

    def __init__(self, module: nn.Module, form: NormForm) -> None:
        super().__init__(module)
        self.form = form

    def eps(self) -> float:
        eps = self.form.eps
        return getattr(self.module, eps) if isinstance(eps, str) else eps

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        module, form = self.module, self.form
        if len(args) != 1 or kwargs or type(x := args[0]) not in ORDINARY_TYPES:
            return self.own(*args, **kwargs)
        weight = getattr(module, form.weight) if form.weight else None
        # Families differ in which dtype wins a mix. A constant epsilon may be the dtype's own.
        mixed = weight is not None and (type(weight) not in ORDINARY_TYPES or weight.dtype != x.dtype)
        untried = x.dtype != torch.float32 and (any_autocast() or x.dtype == torch.float64)
        if mixed or untried or (module.training and not form.trains):
            return self.own(x)
        try:
            if form.centred:
                return ops.layer_norm(x, weight, getattr(module, form.bias) if form.bias else None, self.eps())
            if form.offset:
                return ops.rms_norm(x, weight, self.eps(), offset=form.offset)
            return ops.rms_norm(x, weight, self.eps())
        except ArgumentError:  # a nested tensor, say, or a bad input that the module has its own error for
            return self.own(x)

    def describe(self) -> str:
        return "layer_norm" if self.form.centred else "rms_norm, times 1 + weight" if self.form.offset else "rms_norm"


def recognise_norm(module: nn.Module) -> Recipe | None:
    parameters = dict(module.named_parameters())
    named_so = "norm" in type(module).__name__.lower()
    if next(module.children(), None) is not None:
        return None
    if not named_so and (not parameters or any(each.ndim != 1 for each in parameters.values())):
        return None
    shapes = {each.shape for each in parameters.values()}
    if len(parameters) > 2 or len(shapes) > 1 or any(len(shape) != 1 for shape in shapes):
        raise Mismatch("its parameters are not a weight and a bias over one dimension")
    if next(module.buffers(), None) is not None:
        raise Mismatch("it has buffers, and the norm ops keep no state")

    declared = getattr(module, "normalized_shape", ())
    width = shapes.pop()[0] if shapes else declared if isinstance(declared, int) else (WIDTH, *declared)[-1]
    double = stand_in(module)
    weight, bias, *_ = *sorted(parameters, key=lambda name: "bias" in name), None, None
    base = NormForm(True, weight, bias, _epsilon(double, width))
    forms = [base] if bias else [base, replace(base, centred=False), replace(base, centred=False, offset=1.0)]
    # The square input shows up a norm over another dimension, where its size lets the others run at all.
    shapes_tried = [(2, 5, width), (10, width), (2, 3, 2, width), *[(1, width, width)] * (width <= 256)]
    inputs = [rows_of_every_size(*shape, sizes=_SIZES) for shape in shapes_tried]
    for form in forms:
        candidate = Norm(double, form)
        if all(agree(candidate.run(x), candidate.own(x)) for x in inputs):
            x = noise(2, 3, width)
            if not same_gradients(candidate, x):
                raise Mismatch(f"its gradients differ from those of {candidate.describe()}")
            form = replace(form, trains=same_in_training(candidate, x))
            double.bfloat16()
            if not agree(candidate.run(x.bfloat16()), candidate.own(x.bfloat16()), 0.05):
                raise Mismatch(f"in half precision it differs from {candidate.describe()}")
            return partial(Norm, form=form)
    raise Mismatch("its output differs from rms_norm's and from layer_norm's")


def _epsilon(double: nn.Module, width: int) -> str | float:
    """Solved from `y = x / sqrt(x ** 2 + eps)`, on a row of alternating signs."""
    for parameter in double.parameters():
        parameter.zero_()  # no bias, which would swallow a tiny output
    signs = torch.zeros(1, 1, width, dtype=torch.float32)
    signs[..., 0 : width - width % 2 : 2], signs[..., 1::2] = 1, -1
    for _, parameter in sorted(double.named_parameters(), key=lambda each: "bias" in each[0])[:1]:
        parameter.fill_(1)

    def answer(size: float) -> float:
        out: Tensor = double(signs * size)
        return float(out.flatten()[0])

    tiny, large, share = answer(1e-10), answer(1e6), float(signs.square().mean())
    for parameter in double.parameters():
        parameter.copy_(noise(width))
    eps = max(0.0, share * 1e-20 * ((large / tiny) ** 2 - 1)) if tiny else 0.0
    numbers = {name: value for name, value in vars(double).items() if type(value) is float}
    holders = [name for name, value in numbers.items() if math.isclose(value, eps, rel_tol=1e-3, abs_tol=1e-24)]
    return min(holders, key=lambda name: "eps" not in name) if holders else float(f"{eps:.5g}")
