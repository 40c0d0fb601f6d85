"""A mixture of gated MLPs."""

from functools import partial
from math import inf, nan
from typing import Annotated, Any, Unpack

import torch
from torch import Tensor
from torch.nn import functional

from ..._errors import bad_argument
from ..._quantized import QuantizedWeight, quantize
from ..._specs import QuantizedSpec
from ..arguments import Arguments
from ..checks import bad_shape, check_rank, check_shape
from ..declaration import declare
from ..op import Output
from ..parameters import INTEGERS, A, Array, Floats, FloatsOf, Options
from ..samples import Inputs, Samples, changed, having, sized
from ..tolerance import arithmetic_step, dot_product_slack, rounding_variance
from .activations import Activation

_STEEPEST = 1.13  # the largest slope of any of the activations
_DRAWS = 4
_ACTIVATIONS: dict[str, Any] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def _is_quantized(weight: Any) -> bool:
    return isinstance(weight, (QuantizedWeight, QuantizedSpec)) or getattr(weight, "dtype", None) is None


def expert_count(given: Arguments) -> Any:
    """A quantized `down` has one row for each feature of `x` and each expert."""
    shape = given["down"].shape
    return shape[0] if len(shape) == 3 else shape[0] // max(given["x"].shape[1], 1)


def _outputs(given: Arguments) -> list[Output]:
    check_rank(given, "x", "rows", "hidden")
    check_rank(given, "indices", "rows", "k")
    rows, hidden = given["x"].shape
    if given["indices"].shape[0] != rows:
        raise bad_shape(given, "indices", f"[{rows}, k], with one row for each row of x")
    check_shape(given, "weights", given["indices"].shape, "the shape of indices")
    down = given["down"].shape
    if not _is_quantized(given["down"]):
        if len(down) != 3 or down[1] != hidden:
            raise bad_shape(given, "down", f"[experts, {hidden}, inner], to match x")
    elif down[0] != expert_count(given) * hidden:
        raise bad_shape(given, "down", f"[experts x {hidden}, inner], to match x")
    count, outputs = expert_count(given), 2 * down[-1]
    shape = (count * outputs, hidden) if _is_quantized(given["gate_up"]) else (count, outputs, hidden)
    check_shape(given, "gate_up", shape, "with each expert's gate and then its up projection, to match down and x")
    return [((rows, hidden), given["x"].dtype)]


def _check_indices(arguments: Arguments) -> None:
    count, indices = expert_count(arguments), arguments["indices"]
    # A list is the faster for a few rows, where this check would otherwise rival the kernel.
    if indices.numel() <= 64:
        wrong = [value for row in indices.tolist() for value in row if not 0 <= value < count]
    else:
        values = indices.numpy().astype("int64", copy=False)
        wrong = values[(values < 0) | (values >= count)]
    if len(wrong):
        expected = f"an expert from 0 to {count - 1}" if count else "none, since there are no experts"
        raise bad_argument("indices", f"{wrong[0]}, which is out of range", expected, of="experts")


def _expert_slack(
    x: Tensor, gate_up: Tensor, down: Tensor, activation: str, dtype: torch.dtype, groups: list[int]
) -> Tensor:
    """Each stage errs as its own op may, and the errors of different features add up as independent ones do.

    `groups` has, for each weight, how many of its inputs may be rounded to one scale, or 0.
    """
    # In 16 bits, a kernel may round each stage's result, and a dequantized weight.
    eps = torch.finfo(dtype).eps * (dtype.itemsize == 2)

    def product(rows: Tensor, weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
        result, squares = rows @ weight.T, weight.T.square()
        error = dot_product_slack(rows, weight.T, dtype) + eps * (result.abs() + (rows.square() @ squares).sqrt())
        return result, error + 6 * (rounding_variance(rows, group) @ squares).sqrt() if group else error

    def gated(both: Tensor) -> Tensor:
        gate, up = both.tensor_split(2, -1)
        inner: Tensor = _ACTIVATIONS[activation](gate) * up
        return inner

    both, errors = product(x, gate_up, groups[0])
    (gate, up), (of_gate, of_up), inner = both.tensor_split(2, -1), errors.tensor_split(2, -1), gated(both)
    moved = torch.hypot(_STEEPEST * of_gate * up, _ACTIVATIONS[activation](gate) * of_up) + of_gate * of_up / 6
    moved += 2 * arithmetic_step(dtype) * (gate * up).abs() + eps * inner.abs()
    variance = moved.square() @ down.T.square()
    if groups[0]:  # all features see the same rounded x, so with weights of one sign they move together
        noise = torch.randn(_DRAWS, *x.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        shifts = (gated((x + noise * rounding_variance(x, groups[0]).sqrt()) @ gate_up.T) - inner) @ down.T
        variance = torch.maximum(variance, 36 * shifts.square().mean(0))
    return torch.hypot(variance.sqrt(), product(inner, down, groups[1])[1])


def _slack(arguments: Arguments, dtype: torch.dtype) -> Tensor:
    x, indices, count = arguments["x"], arguments["indices"], expert_count(arguments)
    stacks = [arguments["gate_up"], arguments["down"]]
    groups = [each.group_size if _is_quantized(each) and arguments["quantize_input"] else 0 for each in stacks]
    slack = torch.zeros_like(x)
    if not (x.numel() and indices.numel() and stacks[1].shape[-1]):
        return slack
    stacks = [each.dequantize(x.dtype).unflatten(0, (count, -1)) if _is_quantized(each) else each for each in stacks]
    for expert in indices.unique().tolist():
        rows, places = torch.where(indices == expert)
        own = _expert_slack(x[rows], stacks[0][expert], stacks[1][expert], arguments["activation"], dtype, groups)
        slack.index_add_(0, rows, own * arguments["weights"][rows, places, None].abs())
    return slack


def mixture_sample(t: Inputs, rows: int, hidden: int = 32, inner: int = 16, count: int = 4, k: int = 2) -> Arguments:
    return dict(
        x=t(rows, hidden),
        gate_up=t(count, 2 * inner, hidden, scale=max(hidden, 1) ** -0.5),
        down=t(count, hidden, inner, scale=max(inner, 1) ** -0.5),
        indices=t(rows, count).float().topk(k).indices,
        weights=t(rows, k, scale=0.2, mean=0.5),
    )


def _with_nan_in_one_expert(t: Inputs) -> Arguments:
    given = mixture_sample(t, 3)
    return dict(given, down=having(given["down"], nan, (3, 5, 0)), indices=torch.tensor([[0, 1], [3, 2], [2, 0]]))


_ANY: Samples = {
    "decode": lambda t: mixture_sample(t, 1, 288, 96, 6, 4),
    "prefill": lambda t: mixture_sample(t, 70, 96, 80, 5),
    "a batch decoding": lambda t: mixture_sample(t, 5, count=6, k=3),
    "one expert for all rows": lambda t: dict(mixture_sample(t, 140), indices=t.integers(2, 3, 140, 2)),
    "an expert twice in a row": lambda t: dict(mixture_sample(t, 9), indices=t.integers(0, 2, 9, 2)),
    "experts that end within tiles": lambda t: mixture_sample(t, 6, 21, 13, 5),
    "gelu": lambda t: dict(mixture_sample(t, 3), activation="gelu"),
    "gelu_tanh": lambda t: dict(mixture_sample(t, 3), activation="gelu_tanh"),
    "strided input": lambda t: dict(mixture_sample(t, 3), x=t(32, 3).T, weights=t(2, 3, dtype=t.other).T),
    "int32 indices": lambda t: dict(mixture_sample(t, 3), indices=t.integers(0, 4, 3, 4, dtype=torch.int32)[:, ::2]),
    "terms of one sign": lambda t: dict(
        mixture_sample(t, 2, count=2),
        gate_up=t(2, 128, 32, scale=0.01, mean=0.1),
        down=t(2, 32, 64, scale=0.01, mean=0.05),
    ),
    "zero rows": lambda t: mixture_sample(t, 0),
    "no expert for any row": lambda t: mixture_sample(t, 3, k=0),
    "zero inner features": lambda t: mixture_sample(t, 3, inner=0),
    "NaN": lambda t: dict(mixture_sample(t, 3), x=having(t(3, 32), nan, (1, 31))),
    **sized("rows", mixture_sample, (2, 17, 130)),
    **sized("inner", lambda t, n: mixture_sample(t, 2, 33, n, 3), (1, 17, 65)),
}
_DENSE: Samples = {
    "transposed experts": lambda t: dict(
        mixture_sample(t, 3), gate_up=t(4, 32, 32, scale=0.2).mT, down=t(4, 16, 32, scale=0.2).mT
    ),
    "experts of another dtype": lambda t: dict(mixture_sample(t, 3), down=t(4, 32, 16, scale=0.2, dtype=t.other)),
    "NaN in one expert": _with_nan_in_one_expert,
    "an infinite share": lambda t: dict(mixture_sample(t, 3, k=1), weights=having(t(3, 1), inf, 1)),
    "zero features": lambda t: mixture_sample(t, 3, 0),
}


def _quantized(names: list[str], bits: int, group: int, rounded: bool, stacks: str = "gate_up down") -> Samples:
    def change(t: Inputs, given: Arguments) -> Arguments:
        codes = {name: quantize(given[name].flatten(0, 1), bits, group) for name in stacks.split()}
        return codes | {"quantize_input": rounded}

    label = f"int{bits} {stacks}" + f" groups of {group}" * (group != 32) + " rounded input" * rounded + ", "
    return changed({name: _ANY[name] for name in names}, change, label)


_FEW = ["decode", "prefill", "experts that end within tiles"]


@declare(
    "experts",
    body=False,
    outputs=_outputs,
    check_data=_check_indices,
    slack=_slack,
    autocast="keep",
    samples={
        **_ANY,
        **_DENSE,
        **_quantized(list(_ANY), 8, 32, True),
        **_quantized(_FEW, 4, 32, True),
        **_quantized(_FEW, 8, 32, False),
        **_quantized(_FEW[1:], 4, 24, True),
        **_quantized(_FEW[2:], 4, 32, False),
        **_quantized(_FEW[2:], 8, 32, True, "gate_up"),
        **_quantized(_FEW[2:], 8, 32, True, "down"),
    },
)
def experts(
    x: FloatsOf[A],
    gate_up: Floats | QuantizedWeight,
    down: Floats | QuantizedWeight,
    indices: Annotated[Array, INTEGERS],
    weights: Floats,
    activation: Activation = "silu",
    *,
    quantize_input: bool = False,
    **_: Unpack[Options],
) -> A:
    """A mixture of gated MLPs: row `i` is the sum over `k` of `weights[i, k]` times expert `indices[i, k]` on `x[i]`.

    `gate_up` is `[experts, 2 x inner, hidden]`, each gate first, and `down` is `[experts, hidden, inner]`. Either may
    be quantized, as `quantize(stack.flatten(0, 1))`. `quantize_input` lets the kernel round what meets such a weight.
    """
