"""A linear layer and the cross-entropy of its logits, as one op."""

from functools import partial
from math import inf, nan
from typing import Annotated, Literal, Unpack

import torch

from ..._errors import bad_argument
from ..._quantized import QuantizedWeight, quantize
from ..arguments import Arguments
from ..checks import bad_shape, check_rank, check_shape
from ..declaration import declare
from ..op import Output
from ..parameters import INTEGERS, A, Array, Floats, FloatsOf, Options
from ..samples import Inputs, Samples, changed, having, sized
from ..tolerance import arithmetic_step, dot_product_slack
from .loss import check_targets, loss_output, reduced_slack


def _outputs(given: Arguments) -> list[Output]:
    check_rank(given, "x", "rows", "inputs")
    check_rank(given, "weight", "classes", "inputs")
    (rows, width), (classes, inputs) = given["x"].shape, given["weight"].shape
    if inputs != width:
        raise bad_shape(given, "weight", f"[classes, {width}], to match the last dimension of x")
    check_shape(given, "target", (rows,), "one class for each row of x")
    check_shape(given, "bias", (classes,), "one for each row of weight")
    if given["softcap"] is not None and not 0 < given["softcap"] < inf:
        raise bad_argument("softcap", given["softcap"], "a finite positive number, or None")
    return [loss_output(given["x"], given["reduction"])]


def _slack(arguments: Arguments, dtype: torch.dtype) -> torch.Tensor | float:
    """A row's loss moves by at most twice the largest error among its logits. A soft cap only shrinks that."""
    x, weight, bias = arguments["x"], arguments["weight"], arguments["bias"]
    weight = (weight.dequantize(x.dtype) if isinstance(weight, QuantizedWeight) else weight).T
    if not (len(x) and weight.shape[1]):
        return 0.0
    logits = (x @ weight + (0 if bias is None else bias)).abs()
    errors = dot_product_slack(x, weight, dtype) + arithmetic_step(dtype) * (logits + (arguments["softcap"] or 0))
    return reduced_slack(2 * errors.nan_to_num(0, 0, 0).amax(-1), arguments["reduction"])


def head_sample(t: Inputs, rows: int, inputs: int = 32, classes: int = 40, scale: float = 2) -> Arguments:
    weight = t(classes, inputs, scale=scale * max(inputs, 1) ** -0.5)
    return dict(x=t(rows, inputs), weight=weight, target=having(t.integers(0, classes, rows), classes - 1, slice(1)))


def _each_row(t: Inputs, *size: int) -> Arguments:
    return dict(head_sample(t, *size), reduction="none")


def _ignoring(t: Inputs, index: int, rows: slice, reduction: str = "mean", count: int = 6) -> Arguments:
    given = head_sample(t, count)
    return dict(given, target=having(given["target"], index, rows), ignore_index=index, reduction=reduction)


_ANY: Samples = {
    "SmolLM2-135M width": lambda t: head_sample(t, 9, 576, 300),
    "GPT-2 vocabulary": lambda t: _each_row(t, 3, 16, 50_257),
    "BERT with a bias": lambda t: dict(head_sample(t, 70, 96, 530), bias=t(530), reduction="sum"),
    "Gemma 2 softcap": lambda t: dict(head_sample(t, 7, 64, 130, 6), softcap=5.0, bias=t(130), reduction="none"),
    "a padded batch": lambda t: _ignoring(t, -100, slice(90, 230), count=300),
    "some ignored, no reduction": lambda t: _ignoring(t, -100, slice(0, 6, 2), "none"),
    "a class ignored": lambda t: _ignoring(t, 3, slice(2)),
    "all ignored": lambda t: _ignoring(t, -100, slice(6)),
    "all ignored, summed": lambda t: _ignoring(t, -100, slice(6), "sum"),
    "ending within tiles": lambda t: _each_row(t, 17, 45, 67),
    "zero rows": lambda t: head_sample(t, 0),
    "zero inputs": lambda t: dict(head_sample(t, 3, 0), bias=t(40)),
    "NaN": lambda t: dict(_each_row(t, 4), x=having(t(4, 32), nan, (0, 0), (2, 31))),
}
_DENSE: Samples = {
    "int32 targets": lambda t: dict(head_sample(t, 6), target=t.integers(0, 40, 12, dtype=torch.int32)[::2]),
    "uint8 targets": lambda t: dict(head_sample(t, 6, 8, 300), target=t.integers(150, 160, 6, dtype=torch.uint8)),
    "transposed": lambda t: dict(head_sample(t, 6), x=t(32, 6).T, weight=t(32, 40, scale=0.3).T),
    "weight of another dtype": lambda t: dict(head_sample(t, 3), weight=t(40, 32, scale=0.3, dtype=t.other)),
    "bias of another dtype": lambda t: dict(head_sample(t, 3), bias=t(80, dtype=t.other)[::2]),
    "large logits": lambda t: dict(head_sample(t, 4, 32, 100, 300), reduction="none"),
    "classes masked with -inf": lambda t: dict(
        head_sample(t, 3, 8, 5000), bias=having(t(5000), -inf, slice(4500)), target=t.integers(4500, 5000, 3)
    ),
    "NaN in an ignored row": lambda t: dict(_ignoring(t, -100, slice(1)), x=having(t(6, 32), nan, (0, 3))),
    **sized("rows", _each_row, (1, 5, 33, 130)),
    **sized("inputs", lambda t, n: _each_row(t, 2, n), (1, 31, 129)),
    **sized("classes", lambda t, n: _each_row(t, 3, 32, n), (1, 15, 16, 17, 65, 257)),
}


def _quantized(names: list[str], bits: int, group: int) -> Samples:
    label = f"int{bits}" + f" groups of {group}" * (group != 32) + ", "
    chosen = {name: _ANY[name] for name in names}
    return changed(chosen, lambda _, given: dict(weight=quantize(given["weight"], bits, group)), label)


_FEW = ["ending within tiles", "SmolLM2-135M width", "Gemma 2 softcap"]


@declare(
    "linear_cross_entropy",
    body=False,
    outputs=_outputs,
    check_data=partial(check_targets, "linear_cross_entropy", "weight", 0),
    slack=_slack,
    autocast="lower",
    samples={
        **_ANY,
        **_DENSE,
        **_quantized(list(_ANY), 8, 32),
        **_quantized(_FEW, 4, 32),
        **_quantized(_FEW[:2], 8, 64),
        **_quantized(_FEW[:1], 4, 24),
    },
)
def linear_cross_entropy(
    x: FloatsOf[A],
    weight: Floats | QuantizedWeight,
    target: Annotated[Array, INTEGERS],
    bias: Floats | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    softcap: float | None = None,
    **_: Unpack[Options],
) -> A:
    """`cross_entropy(linear(x, weight, bias), target)` for `[rows, inputs]`, without holding all the logits.

    `softcap` bounds them first, as `softcap * tanh(logits / softcap)`. A row whose target is `ignore_index` has no
    effect on the loss or on any gradient, whatever it holds. The loss is float32 (float64 for float64).
    """
