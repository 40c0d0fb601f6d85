"""One workload, verified and then timed beside eager torch and `torch.compile`."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kernel_core as kc
from kernel_core._measure.timing import time_in_turns
from kernel_core.testing import assert_near

from . import models
from .peers import PEERS

Run = Callable[[], object]

_COLD_BYTES = 400e6  # several times the largest cache, which is an MI300X's 256 MB at worst
_MOST_COPIES = 24
_AGREEMENT = 3.2e-2  # of a result's largest value: the peers round at each step, in bfloat16


@dataclass(frozen=True)
class Timing:
    """Seconds for a call. `device` times are of replayed graphs; `host` times are of calls made from Python."""

    kernel: str
    moved: int  # bytes: each input and each result once
    device: dict[str, float]
    host: dict[str, float]


def copy_bandwidth(device: torch.device) -> float:
    """Bytes a second, read and written together."""
    source = torch.ones(2**28 if device.type == "cuda" else 2**16, dtype=torch.uint8, device=device)
    copies = [partial(torch.empty_like(source).copy_, source)] * 4
    return 2 * source.nbytes * len(copies) / _median_seconds({"copy": _as_a_graph(copies, device)}, device)["copy"]


def measure(workload: models.Workload, backend: str, device: torch.device) -> Timing:
    make = partial(models.made, workload.specs, partial(_random, workload, device))
    ours = [make()]
    function = partial(getattr(kc.ops, workload.op), backend=backend)
    with kc.trace() as trace:
        results = _step(function, ours[0])
    moved = sum(each.nbytes for each in (*ours[0].values(), *results) if hasattr(each, "nbytes"))
    if device.type == "cuda":  # calls take turns over copies of their inputs, so that none is served from a cache
        ours += [make() for _ in range(min(_MOST_COPIES, int(_COLD_BYTES // moved)))]
    dtype = next(iter(workload.specs.values())).dtype
    dense = [
        {n: v.dequantize(dtype) if isinstance(v, kc.QuantizedWeight) else v for n, v in each.items()} for each in ours
    ]

    torch.compiler.reset()
    peer = PEERS[workload.op]
    compiler = "inductor" if device.type == "cuda" else "eager"
    compiled: Callable[..., Any] = torch.compile(peer, dynamic=False, backend=compiler)
    rivals: dict[str, Callable[..., Any]] = {"eager torch": peer, "torch.compile": compiled}
    for name, rival in rivals.items():
        for mine, theirs in zip(results, _step(rival, dense[0]), strict=True):
            try:
                assert_near(mine, theirs, _AGREEMENT * float(theirs.abs().max()))
            except AssertionError as error:
                raise AssertionError(f"a result differs from that of {name}: {error}") from None

    contestants: dict[str, Any] = {"ours": (function, ours), "eager": (peer, dense), "compiled": (compiled, dense)}
    runs = {name: [partial(_step, run, each) for each in copies] for name, (run, copies) in contestants.items()}
    graphs = _median_seconds({name: _as_a_graph(each, device) for name, each in runs.items()}, device)
    calls = _median_seconds({name: partial(_all, each) for name, each in runs.items()}, device)
    on_the_device, from_python = ({name: each[name] / len(ours) for name in runs} for each in (graphs, calls))
    return Timing(trace.records[0].name, moved, on_the_device, from_python)


def _random(workload: models.Workload, device: torch.device, name: str, spec: kc.TensorSpec) -> Tensor:
    tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)
    if name == "mask":
        return tensor.fill_(True).tril(spec.shape[3] - spec.shape[2])
    if name == "target":
        return tensor.random_(workload.specs["logits"].shape[1])
    if not spec.dtype.is_floating_point:
        return tensor.random_(torch.iinfo(spec.dtype).min, torch.iinfo(spec.dtype).max + 1)
    return tensor.uniform_(0.001, 0.002) if "scale" in name else tensor.normal_()


def _step(function: Callable[..., Any], arguments: dict[str, Any]) -> Sequence[Tensor]:
    """The results and, in training, the gradients. An input of the same shape stands in for each incoming one."""
    # Fresh leaves, since autograd ties a leaf to the stream on which it was first used.
    leaves = {n: v.detach().requires_grad_() for n, v in arguments.items() if getattr(v, "requires_grad", False)}
    result = function(**arguments | leaves)
    outputs = result if isinstance(result, tuple) else (result,)
    if not leaves:
        return outputs
    first = next(iter(leaves.values())).detach()
    incoming = [first if each.ndim else torch.ones_like(each) for each in outputs]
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


def _median_seconds(runs: dict[str, Run], device: torch.device) -> dict[str, float]:
    rounds, turn = (7, 0.002) if device.type == "cuda" else (1, 0.0)
    times = time_in_turns(runs, device, rounds=rounds, turn_seconds=turn)
    return {name: statistics.median(each) for name, each in times.items()}
