"""How far a composite's results move when each of its parts errs as it may.

Later stages amplify the errors of earlier ones by amounts that no short formula bounds, so the body is run with them.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._frozen import values_of
from .._ops.arguments import Arguments, as_outputs, map_items, written
from .._ops.bodies import served_by
from .._ops.op import Op
from .._ops.tolerance import ROUNDING
from .._selection.ranking import reference_kernel
from .comparison import Expected, Gain, expectation
from .memory import copies_on_cpu

_DRAWS = 8
_SEED = 0x5EED5  # not that of the samples, whose errors would then follow their values
_DEVIATIONS_IN_A_BOUND = 4  # a part's tolerance is a worst case, and its usual error is smaller
_LEAST_GAIN = 0.01  # a few 16-bit stages that all round one way reach this

# Of a part's place in the order of calls, its op and arguments, and one of its floating results.
_Change = Callable[[int, Op, Arguments, torch.Tensor], torch.Tensor]


def with_errors_of_parts(op: Op, arguments: Arguments, outputs: list[Expected]) -> list[Expected]:
    """The expectations, with each element's bound widened by the parts' errors, and with bounds on gains."""
    dtypes: dict[tuple[int, Op], torch.dtype] = {}
    deviations: dict[tuple[int, Op, torch.Size], torch.Tensor] = {}
    generator = torch.Generator().manual_seed(_SEED)

    def noting(place: int, part: Op, given: Arguments, result: torch.Tensor) -> torch.Tensor:
        dtypes[place, part] = result.dtype
        return result

    def erring(place: int, part: Op, given: Arguments, result: torch.Tensor) -> torch.Tensor:
        if (key := (place, part, result.shape)) not in deviations:
            dtype = dtypes.get((place, part), torch.float32)
            allowed = expectation(part, result, dtype, part.slack(given, dtype) if part.slack else 0.0).allowed
            deviations[key] = torch.as_tensor(allowed, device="cpu") / _DEVIATIONS_IN_A_BOUND
        return result + deviations[key] * _normal(result, generator)

    def run(change: _Change, *, widen: bool = True) -> list[torch.Tensor]:
        given = op.round_inputs(arguments) if op.round_inputs and widen else arguments
        return _run(op, copies_on_cpu(given, widen=widen), change)

    # The run in the call's own dtypes also shows what the plain torch code between the parts costs.
    runs = [run(noting, widen=False), *(run(erring) for _ in range(_DRAWS))]
    runs.append(run(lambda place, part, given, result: result * (place < len(dtypes) - 1)))  # without the last part
    declared = sum(_declared_rtol(part, dtype) for (_, part), dtype in dtypes.items())

    found = []
    for index, output in enumerate(outputs):
        if not (output.dtype in ROUNDING and output.values.numel()):
            found.append(output)
            continue
        values = output.values.double()
        # A body that selects by value may give another shape, which says nothing about any element.
        *moved, rest = (each[index].double() if each[index].shape == values.shape else values for each in runs)
        errors = torch.stack(moved).sub_(values).nan_to_num_(0, 0, 0)
        variance = errors.square().sum(0) / _DRAWS
        # An element's own variance rests on few draws, so it counts twice; its row's covers one that they missed.
        allowed = output.allowed + 6 * torch.maximum(2 * variance, variance.mean(-1, keepdim=True)).sqrt()
        if index < op.returns:
            terms = {"it": values, "the term that its last part adds": values - rest}
        else:
            terms = {"what was written": values * (variance > 0)}
        tolerance = op.tolerance[output.dtype]
        variance += (tolerance.atol + torch.finfo(output.dtype).eps / 2 * values.abs().nan_to_num(0, 0, 0)).square()
        least = _LEAST_GAIN + declared + _declared_rtol(op, output.dtype)
        gains = [_gain(name, term, allowed, errors, variance, least) for name, term in terms.items()]
        found.append(output._replace(allowed=allowed, gains=tuple(filter(None, gains))))
    return found


def _run(op: Op, arguments: Arguments, change: _Change) -> list[torch.Tensor]:
    """The body on references, nested bodies too. Gives the results, then the tensors that the op writes to."""
    place = -1

    def serve(part: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal place
        own = {name: each for name, each in kwargs.items() if name not in ("backend", "device_type")}
        given = map_items(part.checked(part.bind(args, own)), lambda _, each: values_of(each))
        if part.parts:
            return served_by(serve, part.parts, **given)
        result = served_by("references", reference_kernel(part).kernel.fn, **given)
        results = [
            change(place := place + 1, part, given, each) if each.dtype in ROUNDING else each
            for each in as_outputs(result)
        ]
        return tuple(results) if isinstance(result, tuple) else next(iter(results), None)

    assert op.parts is not None
    return as_outputs(served_by(serve, op.parts, **arguments)) + written(op.mutates, arguments)


def _normal(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu")


def _declared_rtol(op: Op, dtype: torch.dtype) -> float:
    """What an op allows beyond rounding, which may all fall on one side."""
    return max(op.tolerance[dtype].rtol - ROUNDING[dtype].rtol, 0.0)


def _gain(
    name: str, term: torch.Tensor, allowed: torch.Tensor, errors: torch.Tensor, variance: torch.Tensor, least: float
) -> Gain | None:
    """A least-squares fit of the error to the term, in which rounding errors cancel and a wrong factor does not."""
    term = term.nan_to_num(0, 0, 0)
    precision = allowed.pow(-2).nan_to_num(0, 0, 0)
    if not 0 < (energy := float((term.square() * precision).sum())) < torch.inf:
        return None
    weights = term * precision / energy
    # Errors may be independent, or move together, as all do that follow from one large input.
    apart = float((weights.square() * variance).sum().sqrt())
    together = float((errors.reshape(len(errors), -1) @ weights.flatten()).square().sum().div(_DRAWS).sqrt())
    # Coarse rounding has a bias too: small inputs beside a large one all become zero.
    bias = float(((variance * precision).sum() / energy).sqrt()) / 2
    return Gain(name, weights, max(least, bias) + 6 * max(apart, together))
