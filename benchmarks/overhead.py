"""Measure what the dispatcher itself costs: at start-up, on each call, and in memory."""

import argparse
import itertools
import json
import resource
import statistics
import subprocess
import sys
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import kernel_core as kc
from kernel_core.testing import assert_matches

from .harness import Contestant, describe_machine, machine, race, table

Figures = dict[str, float]

STARTUP = """
import time
import torch
x, weight = torch.ones(1, 4096), torch.ones(4096)
start = time.perf_counter()
import kernel_core as kc
imported = time.perf_counter()
out = kc.ops.rms_norm(x, weight)
called = time.perf_counter()
assert torch.allclose(out, x)
print(imported - start, called - imported)
"""


def startup(processes: int = 7) -> Figures:
    _python(f"import sys; sys.dont_write_bytecode = False\n{STARTUP}")  # leaves bytecode, as pip does on installing
    runs = [[1e3 * float(seconds) for seconds in _python(STARTUP).split()] for _ in range(processes)]
    return {
        "import kernel_core, after torch (ms)": statistics.median(run[0] for run in runs),
        "first call (ms)": statistics.median(run[1] for run in runs),
        "import and first call (ms)": statistics.median(map(sum, runs)),
    }


def dispatch() -> Figures:
    """Every route ends in one Python function that only allocates its result, so the differences are dispatch."""

    def allocate(x: Tensor, weight: Tensor | None = None) -> Tensor:
        return torch.empty_like(x)

    def verify(result: object) -> None:
        assert isinstance(result, Tensor)
        assert result.shape == x.shape

    x, weight = torch.ones(1, 64), torch.ones(64)
    library = torch.library.Library("kernel_core_benchmark", "DEF")
    library.define("allocate(Tensor x, Tensor? weight) -> Tensor")
    library.impl("allocate", allocate, "CPU")
    library_op, rms_norm = torch.ops.kernel_core_benchmark.allocate.default, kc.ops.rms_norm
    strides = itertools.count(64)

    def unseen() -> Tensor:
        return x.as_strided((1, 64), (next(strides), 1))  # a signature that no call has had

    runs: dict[str, Callable[[], object]] = {
        "direct": lambda: allocate(x, weight),
        "library": lambda: library_op(x, weight),
        "cached": lambda: rms_norm(x, weight),
        "direct, unseen": lambda: allocate(unseen(), weight),
        "miss": lambda: rms_norm(unseen(), weight),
    }
    with kc.use(kernels=[kc.Kernel("rms_norm", allocate)]):
        chosen = kc.explain("rms_norm", x, weight).chosen
        assert chosen is not None
        assert chosen.backend == "scope"
        seconds = race({name: Contestant(run, verify) for name, run in runs.items()}, rounds=31)
    return {
        "a torch.library op adds (us)": 1e6 * (seconds["library"] - seconds["direct"]),
        "a cached kc.ops call adds (us)": 1e6 * (seconds["cached"] - seconds["direct"]),
        "a cache miss adds (us)": 1e6 * (seconds["miss"] - seconds["direct, unseen"]),
    }


def arrays() -> Figures:
    """The same memory as a tensor and as a NumPy array, through the best installed kernel."""
    x, weight = torch.randn(512, 4096), torch.randn(4096)
    x_array, weight_array = x.numpy(), weight.numpy()

    def verify(result: object) -> None:
        assert_matches("rms_norm", torch.as_tensor(result), x, weight)

    runs: dict[str, Callable[[], object]] = {
        "torch": lambda: kc.ops.rms_norm(x, weight),
        "numpy": lambda: kc.ops.rms_norm(x_array, weight_array),
    }
    seconds = race({name: Contestant(run, verify) for name, run in runs.items()}, rounds=151)
    # Torch's profiler sees torch's allocations, and tracemalloc NumPy's.
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        result = runs["numpy"]()
        allocated = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    verify(result)
    allocated += sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    return {
        "rms_norm on 512 x 4096 tensors (us)": 1e6 * seconds["torch"],
        "the same on NumPy arrays (us)": 1e6 * seconds["numpy"],
        "the NumPy call allocates (% of its output)": 100 * allocated / x.nbytes,
    }


def scopes() -> Figures:
    """A miss costs ten times a hit, so these show that scopes keep the cache."""
    x, weight = torch.ones(1, 64), torch.ones(64)
    kernels = [kc.Kernel("softmax", lambda x: x)]

    def plain() -> Tensor:
        return kc.ops.rms_norm(x, weight)

    def in_new_scope() -> Tensor:
        with kc.use(strict=False):
            return plain()

    def verify(result: object) -> None:
        assert_matches("rms_norm", result, x, weight)

    runs = {"plain": plain, "scope": in_new_scope, "method": kc.Module(plain).load_forward(kernels)}
    seconds = race({name: Contestant(run, verify) for name, run in runs.items()}, rounds=31)
    return {
        "making and entering a scope for one call adds (us)": 1e6 * (seconds["scope"] - seconds["plain"]),
        "a loaded method adds (us)": 1e6 * (seconds["method"] - seconds["plain"]),
    }


def memory(shapes: int) -> Figures:
    """In a process of its own, so that no earlier call has filled the cache."""
    figures: Figures = json.loads(_python(f"import benchmarks.overhead as o; o.print_memory_growth({shapes})"))
    return figures


def print_memory_growth(shapes: int) -> None:
    weight, figures = torch.ones(8), {}
    for count in range(1, shapes + 1):
        x = torch.empty(0, count, 8)  # no elements, so the tensors' own memory stays out of the figure
        assert kc.ops.rms_norm(x, weight).shape == x.shape
        if count in (1, shapes // 10, shapes // 2, shapes):
            figures[f"resident memory after {count:,} of {shapes:,} distinct shapes (MB)"] = _resident_bytes() / 1e6
    print(json.dumps(figures))


def _resident_bytes() -> int:
    statm = Path("/proc/self/statm")
    if statm.exists():
        return int(statm.read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS: the peak, in bytes


def _python(code: str) -> str:
    root = Path(__file__).parents[1]
    return subprocess.run([sys.executable, "-c", code], cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    names = ["startup", "dispatch", "arrays", "scopes", "memory"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--shapes", type=int, default=1_000_000, help="for memory (default: %(default)s)")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.shapes < 1:
        parser.error(f"--shapes is {args.shapes}; expected 1 or more")

    parts: dict[str, Callable[[], Figures]] = dict(
        startup=startup, dispatch=dispatch, arrays=arrays, scopes=scopes, memory=partial(memory, args.shapes)
    )
    figures = {name: value for part in args.only for name, value in parts[part]().items()}
    if args.json:
        print(json.dumps({"machine": machine(), "results": figures}, indent=2))
    else:
        rows = [[name, f"{value:.1f}"] for name, value in figures.items()]
        print(f"{describe_machine()}\n\n{table(['figure', 'value'], rows)}")


if __name__ == "__main__":
    main()
