"""Each workload on every kernel that takes it, verified and then timed beside eager torch and `torch.compile`."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kernel_core as kc
from kernel_core.testing import assert_near

from . import models
from .peers import PEERS
from .processes import Place
from .timing import Run, median_seconds

Key = tuple[str, str]  # a phase, and a workload's label

PARTS = "parts"
EAGER, COMPILED = "eager torch", "torch.compile"
_COLD_BYTES = 400e6  # several times the largest cache, which is an MI300X's 256 MB at worst
_MOST_COPIES = 24
_AGREEMENT = 3.2e-2  # of a result's largest value: the peers round at each step, in bfloat16
_WRITTEN = ("keys", "values")


@dataclass(frozen=True)
class Timing:
    """Seconds for a call, by kernel or peer. `device` times are of replayed graphs; `host` times, from Python."""

    op: str
    default: str  # the kernel that runs if none is named
    moved: int  # bytes: each input and each result once
    device: dict[str, float]
    host: dict[str, float]

    @property
    def kernels(self) -> list[str]:
        return [name for name in self.device if name not in (EAGER, COMPILED)]


def workloads(ops: Sequence[str], model: models.Model, tokens: int) -> dict[Key, models.Workload]:
    steps = {"decode": (1, tokens // 2), "prefill": (tokens, tokens), "training": (tokens // 2, tokens // 2)}
    return {
        (phase, each.label): each
        for phase, sizes in steps.items()
        for each in models.workloads(model, torch.bfloat16, *sizes, training=phase == "training")
        if each.op in ops and (phase != "training" or each.op in models.WITH_A_BACKWARD_KERNEL)
    }


def copy_bandwidth(place: Place, _: object = None) -> Iterator[float]:
    """Bytes a second, read and written together."""
    device = place.torch_device
    source = torch.ones(2**28 if device.type == "cuda" else 2**16, dtype=torch.uint8, device=device)
    copies = [partial(torch.empty_like(source).copy_, source)] * 4
    yield 2 * source.nbytes * len(copies) / median_seconds({"copy": _as_a_graph(copies, device)}, device)["copy"]


def measure_each(place: Place, planned: dict[Key, models.Workload]) -> Iterator[tuple[Key, Timing | str]]:
    place.call_as_users_do()
    kc.configure(disable=place.promoted())  # an earlier run's winners must win again to stay in the entry
    for category in (kc.PluginWarning, kc.FallbackWarning):
        warnings.simplefilter("error", category)
    for key, workload in planned.items():
        try:
            yield key, _measure(workload, place)
        except Exception as error:
            yield key, f"{type(error).__name__}: {error}"


def _measure(workload: models.Workload, place: Place) -> Timing:
    device = place.torch_device
    torch.manual_seed(0)
    make = partial(models.made, workload.specs, partial(_random, workload, device))
    ours = [make()]
    default, kernels = _kernels(workload.op, ours[0], place)
    moved = sum(
        each.nbytes for each in (*ours[0].values(), *_step(kernels[default], ours[0])) if hasattr(each, "nbytes")
    )
    if device.type == "cuda":  # calls take turns over copies of their inputs, so that none is served from a cache
        ours += [make() for _ in range(min(_MOST_COPIES, int(_COLD_BYTES // moved)))]
    dtype = next(iter(workload.specs.values())).dtype
    dense = [
        {n: v.dequantize(dtype) if isinstance(v, kc.QuantizedWeight) else v for n, v in each.items()} for each in ours
    ]

    torch.compiler.reset()
    peer = PEERS[workload.op]
    contestants = {name: (kernel, ours) for name, kernel in kernels.items()}
    contestants |= {EAGER: (peer, dense), COMPILED: (torch.compile(peer, dynamic=False, backend=place.compiler), dense)}
    expected = _effects(peer, dense[0])
    for name, (function, copies) in contestants.items():
        for found, true in zip(_effects(function, copies[0]), expected, strict=True):
            try:
                assert_near(found, true, _AGREEMENT * float(true.abs().max()))
            except AssertionError as error:
                raise AssertionError(f"a result of {name} differs from that of {EAGER}: {error}") from None

    runs = {name: [partial(_step, run, each) for each in copies] for name, (run, copies) in contestants.items()}
    graphs = median_seconds({name: _as_a_graph(each, device) for name, each in runs.items()}, device)
    calls = median_seconds({name: partial(_all, each) for name, each in runs.items()}, device)
    on_the_device, from_python = ({name: each[name] / len(ours) for name in runs} for each in (graphs, calls))
    return Timing(workload.op, default, moved, on_the_device, from_python)


def _kernels(op: str, arguments: dict[str, Any], place: Place) -> tuple[str, dict[str, Callable[..., Any]]]:
    """The default's name, and a call of each kernel that accepts. A composite's parts count as one."""
    routes = {name: [f"{place.name}/{name}"] for name in place.kernels(op)}
    routes[PARTS] = [PARTS, place.name]
    kernels: dict[str, Callable[..., Any]] = {}
    for name, backend in routes.items():
        chosen = kc.explain(op, **arguments, backend=backend).chosen
        if chosen and chosen.name == name:
            kernels[name] = partial(getattr(kc.ops, op), backend=backend)
    why = kc.explain(op, **arguments)
    if why.chosen is None or why.chosen.backend not in (place.name, PARTS) or why.chosen.name not in kernels:
        raise AssertionError(f"{place.name} does not serve {why}")
    return why.chosen.name, kernels


def _effects(function: Callable[..., Any], arguments: dict[str, Any]) -> list[Tensor]:
    """The results, and the arguments that it writes to. Those are copies, so that no call does another's writing."""
    written = {name: arguments[name].clone() for name in _WRITTEN if name in arguments}
    return [*_step(function, arguments | written), *written.values()]


def _random(workload: models.Workload, device: torch.device, name: str, spec: kc.TensorSpec) -> Tensor:
    tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)
    if name == "mask":
        return tensor.fill_(True).tril(spec.shape[3] - spec.shape[2])
    if name == "target":
        specs = workload.specs
        return tensor.random_(specs["logits"].shape[1] if "logits" in specs else specs["weight"].shape[0])
    if not spec.dtype.is_floating_point:
        return tensor.random_(torch.iinfo(spec.dtype).min, torch.iinfo(spec.dtype).max + 1)
    # Projections keep their inputs' size. Larger ones make scores so sharp that one rounding moves a head's attention.
    if name == "scales":  # for int4 codes, whose deviation is under 5, in groups of 32
        return tensor.uniform_(0.1, 0.3).mul_((32 * spec.shape[1]) ** -0.5)
    if name.endswith("weight") and spec.ndim == 2:
        return tensor.normal_(0, spec.shape[1] ** -0.5)
    return tensor.uniform_(0.001, 0.002) if "scale" in name else tensor.normal_()


def _step(function: Callable[..., Any], arguments: dict[str, Any]) -> Sequence[Tensor]:
    """The results and, in training, the gradients. An input of the same shape, or else the result, stands in for each
    incoming one."""
    # Fresh leaves, since autograd ties a leaf to the stream on which it was first used.
    leaves = {n: v.detach().requires_grad_() for n, v in arguments.items() if getattr(v, "requires_grad", False)}
    result = function(**arguments | leaves)
    outputs = result if isinstance(result, tuple) else (result,)
    if not leaves:
        return outputs
    first = next(iter(leaves.values())).detach()
    incoming = [first if each.shape == first.shape else each.detach() for each in outputs]
    return [*(each.detach() for each in outputs), *torch.autograd.grad(outputs, list(leaves.values()), incoming)]


def _all(runs: Sequence[Run]) -> None:
    for run in runs:
        run()


def _as_a_graph(runs: Sequence[Run], device: torch.device) -> Run:
    """Capturing also shows that the calls never wait for the device."""
    if device.type != "cuda":
        return partial(_all, runs)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        _all(runs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        _all(runs)
    return graph.replay
