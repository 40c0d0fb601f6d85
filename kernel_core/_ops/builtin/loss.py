"""Cross-entropy loss."""

from functools import partial
from math import inf, nan
from typing import Annotated, Any, Literal, Unpack

import torch

from ..._errors import bad_argument
from ..arguments import Arguments
from ..checks import check_rank, check_shape
from ..declaration import declare
from ..op import Output
from ..parameters import INTEGERS, A, Array, FloatsOf, Options
from ..samples import Inputs, having, sized
from ..tolerance import arithmetic_step


def _batch(t: Inputs, rows: int, classes: int, scale: float = 3) -> Arguments:
    return dict(logits=t(rows, classes, scale=scale), target=t.integers(0, classes, rows))


def _ignoring(t: Inputs, index: int, rows: slice, reduction: str = "mean") -> Arguments:
    given = _batch(t, 6, 40)
    return dict(given, target=having(given["target"], index, rows), ignore_index=index, reduction=reduction)


def check_targets(op: str, name: str, axis: int, arguments: Arguments) -> None:
    """The classes lie along `axis` of the argument `name`."""
    classes, ignored = arguments[name].shape[axis], arguments["ignore_index"]
    target = arguments["target"]
    # A list is the faster for a few rows, where this check would otherwise rival the kernel.
    if len(target) <= 64:
        wrong = [value for value in target.tolist() if not 0 <= value < classes and value != ignored]
    else:
        values = target.numpy().astype("int64", copy=False)
        wrong = values[((values < 0) | (values >= classes)) & (values != ignored)]
    if len(wrong):
        expected = f"a class from 0 to {classes - 1}, or ignore_index ({ignored})"
        raise bad_argument("target", f"{wrong[0]}, which is out of range", expected, of=op)


def reduced_slack(rows: torch.Tensor, reduction: str) -> torch.Tensor:
    return {"none": rows, "sum": rows.sum(), "mean": rows.max()}[reduction]


def loss_output(rows: Any, reduction: str) -> Output:
    dtype = torch.float64 if rows.dtype == torch.float64 else torch.float32
    return (rows.shape[0],) if reduction == "none" else (), dtype


def _slack(arguments: Arguments, dtype: torch.dtype) -> torch.Tensor | float:
    """A row's loss is the difference of two numbers as large as its logits."""
    logits = arguments["logits"]
    if not logits.numel():
        return 0.0
    return reduced_slack(2 * arithmetic_step(dtype) * logits.nan_to_num(0, 0, 0).abs().amax(-1), arguments["reduction"])


def _outputs(given: Arguments) -> list[Output]:
    check_rank(given, "logits", "rows", "classes")
    rows = given["logits"].shape[0]
    check_shape(given, "target", (rows,), "one class for each row of logits")
    return [loss_output(given["logits"], given["reduction"])]


@declare(
    "cross_entropy",
    body=False,
    outputs=_outputs,
    check_data=partial(check_targets, "cross_entropy", "logits", 1),
    slack=_slack,
    autocast="keep",
    samples={
        "SmolLM2 vocabulary": lambda t: _batch(t, 5, 49_152),
        "GPT-2 vocabulary": lambda t: dict(_batch(t, 3, 50_257), reduction="none"),
        "ImageNet classes": lambda t: dict(_batch(t, 130, 1000), reduction="sum"),
        "many rows": lambda t: _batch(t, 2051, 10),
        "some ignored": lambda t: _ignoring(t, -100, slice(0, 6, 2)),
        "some ignored, no reduction": lambda t: _ignoring(t, -100, slice(2), "none"),
        "a class ignored": lambda t: _ignoring(t, 3, slice(2)),
        "all ignored": lambda t: _ignoring(t, -100, slice(6)),
        "all ignored, summed": lambda t: _ignoring(t, -100, slice(6), "sum"),
        "int32 targets": lambda t: dict(logits=t(6, 40), target=t.integers(0, 40, 12, dtype=torch.int32)[::2]),
        "uint8 targets": lambda t: dict(logits=t(6, 300), target=t.integers(150, 160, 6, dtype=torch.uint8)),
        "transposed": lambda t: dict(_batch(t, 6, 40), logits=t(40, 6).T),
        "shifted by a token": lambda t: dict(logits=t(7, 41)[:-1], target=t.integers(0, 41, 7)[1:]),
        "zero rows": lambda t: _batch(t, 0, 8),
        "large logits": lambda t: dict(_batch(t, 4, 100, 3000), reduction="none"),
        "classes masked with -inf": lambda t: dict(
            logits=having(t(3, 5000), -inf, (..., slice(4500))), target=t.integers(4500, 5000, 3)
        ),
        "NaN": lambda t: dict(_batch(t, 4, 67), logits=having(t(4, 67), nan, (0, 0), (2, 66)), reduction="none"),
        "NaN in an ignored row": lambda t: dict(_ignoring(t, -100, slice(1)), logits=having(t(6, 40), nan, (0, 3))),
        **sized("classes", lambda t, n: dict(_batch(t, 3, n), reduction="none")),
    },
)
def cross_entropy(
    logits: FloatsOf[A],
    target: Annotated[Array, INTEGERS],
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    **_: Unpack[Options],
) -> A:
    """The loss of `[rows, classes]` logits against integer targets, in float32 (float64 for float64)."""
