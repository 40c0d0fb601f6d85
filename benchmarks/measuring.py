"""One case's measurement: `kc.ops`, torch's routes, torch.compile and the hardware's limit, verified and in turns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from timeit import timeit

import torch

import kernel_core as kc
from kernel_core import testing

from . import limits
from .cases import Case
from .harness import Contestant, copies_beyond_cache, rotating, take_turns, verify
from .routes import Inputs, Route

# Torch's routes round after each step, so they are held to a looser bound than the op's own: enough to show that they
# compute the same thing. It is relative, plus that much of the result's root mean square.
PEER_TOLERANCE = {torch.float32: 1e-4, torch.int8: 1e-4, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Result:
    op: str
    phase: str
    shape: str
    dtype: str
    kernel: str
    eager_route: str  # the fastest
    limit: str  # "copy", "read" or "arithmetic"
    nbytes: int  # of the inputs and outputs
    multiply_adds: int
    microseconds: dict[str, float]  # "kc", "limit", each route, and perhaps "compile"

    def speedup(self, peer: str | None = None) -> float:
        return self.microseconds[peer or self.eager_route] / self.microseconds["kc"]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def nbytes(values: object) -> int:
    if isinstance(values, dict | tuple):
        return sum(map(nbytes, values.values() if isinstance(values, dict) else values))
    return values.nbytes if isinstance(values, torch.Tensor | kc.QuantizedWeight) else 0


def calling(function: Callable[..., object], inputs: Inputs, *, cold: bool) -> Callable[[], object]:
    """With `cold`, each call has its own copy of the large inputs, and meets it again only after it left the caches."""

    def fresh(value: object) -> object:
        if nbytes(value) < nbytes(inputs) / 100:
            return value
        if isinstance(value, kc.QuantizedWeight):
            return replace(value, codes=value.codes.clone(), scales=value.scales.clone())
        assert isinstance(value, torch.Tensor)
        return value.clone()

    count = copies_beyond_cache(nbytes(inputs)) if cold else 1
    copies = [inputs, *({name: fresh(value) for name, value in inputs.items()} for _ in range(count - 1))]
    return rotating([partial(function, **each) for each in copies])


def ours(case: Case, inputs: Inputs) -> Contestant:
    run = calling(getattr(kc.ops, case.op), inputs, cold=case.cold)
    return Contestant(run, lambda result: testing.assert_matches(case.op, result, **inputs))


def measure(case: Case, *, rounds: int, with_compile: bool) -> Result:
    torch.manual_seed(0)
    inputs = case.inputs()
    expected = getattr(kc.ops, case.op)(**inputs)  # the standard for the peers, once the next lines have verified it
    contestants = {"kc": ours(case, inputs)}
    verify("kc", contestants["kc"])
    prepared = {route.prepare: route.prepare(**inputs) for route in case.routes.values()}

    def peer(route: Route, function: Callable[..., object], *, cold: bool) -> Contestant:
        # A rounded input moves our own result by about 1% of its spread.
        tolerance = max(PEER_TOLERANCE[case.dtype], route.tolerance, 0.05 * inputs.get("quantize_input", False))
        return Contestant(calling(function, prepared[route.prepare], cold=cold), partial(_near, expected, tolerance))

    def first_time(name: str, contestant: Contestant) -> float:
        seconds = verify(name, contestant)
        return seconds if seconds > 1 else min(seconds, timeit(contestant.run, number=1))

    # A route that is slow, and far behind another, stays out of the turns: some take seconds.
    once = {name: first_time(name, peer(route, route.run, cold=False)) for name, route in case.routes.items()}
    close = [name for name, seconds in once.items() if seconds < max(0.05, 4 * min(once.values()))]
    contestants |= {name: peer(case.routes[name], case.routes[name].run, cold=case.cold) for name in close}
    moved = nbytes(inputs) + nbytes(expected)
    others = bounds = _limits(case, moved)
    if with_compile:
        torch.compiler.reset()  # past a few recompilations of one function, torch.compile gives up
        route = case.routes[min((name for name in once if case.routes[name].compilable), key=once.__getitem__)]
        others = bounds | {
            "compile": peer(route, torch.compile(route.run, fullgraph=True, dynamic=False), cold=case.cold)
        }
    for name, contestant in others.items():
        verify(name, contestant)

    seconds = once | take_turns({name: each.run for name, each in (contestants | others).items()}, rounds)
    seconds["limit"] = min(seconds.pop(name) for name in bounds)
    chosen = kc.explain(case.op, **inputs).chosen
    assert chosen is not None  # the op has just run
    return Result(
        case.op,
        case.phase,
        case.shape,
        dtype_name(case.dtype),
        f"{chosen.backend}/{chosen.name}",
        min(case.routes, key=seconds.__getitem__),
        case.limit,
        moved,
        case.multiply_adds,
        {name: round(value * 1e6, 2) for name, value in seconds.items()},
    )


def _limits(case: Case, moved: int) -> dict[str, Contestant]:
    if case.limit == "arithmetic":
        return limits.multiplying(case.multiply_adds)
    if case.limit == "read":
        return limits.reading(moved, copies_beyond_cache(moved) if case.cold else 1)
    return limits.copying(moved)


def _near(expected: object, tolerance: float, result: object) -> None:
    pairs = zip(*(value if isinstance(value, tuple) else (value,) for value in (result, expected)), strict=True)
    for actual, wanted in pairs:
        assert actual.dtype == wanted.dtype
        size = wanted.float().abs()
        testing.assert_near(actual, wanted, size.add_(size.square().mean().sqrt()).mul_(tolerance))
