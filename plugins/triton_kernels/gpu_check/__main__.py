# mypy: disable-error-code="import-untyped"
"""`make gpu`: conformance on the card, then the benchmark, in one report. Exits with 0 only if all of it passed."""

import argparse
import os
import platform
import sys
import time
import warnings
from pathlib import Path

import torch

import kernel_core as kc

from . import benchmark, cards, models
from .conformance import DTYPES, OPS, Outcome, Place, Shard, run_shards
from .report import Findings, markdown

_CONFORMANCE_SHARE = 0.6  # of the time, at most
_BYTES_FOR_A_JOB = 1.5e9  # a process's context on the card
_TINY = models.Model("tiny", 64, 96, 2, 1, 32, 200)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu", description=__doc__)
    add = parser.add_argument
    add("--device", type=int, default=0, metavar="INDEX", help="which card (default: 0)")
    add("--minutes", type=float, default=7.0, help="what has not begun by then is left out (default: 7)")
    add("--op", dest="ops", action="append", choices=OPS, metavar="OP", help="only this op; may be repeated")
    add("--report", type=Path, default=Path("gpu-report.md"), metavar="PATH")
    add("--interpret", choices=cards.PROCESSORS, metavar="ARCH", help="no card: Triton's interpreter, on small sizes")
    return parser.parse_args()


def _card(index: int) -> tuple[Place, dict[str, str], int]:
    """Where to run, its description, and its free memory."""
    name = "rocm" if torch.version.hip else "cuda"
    backend = next(each for each in kc.backends() if each.name == name)
    if not backend.available:
        sys.exit(f"make gpu: {backend.reason}. Without a card, try GPU_OPTIONS='--interpret sm_90'.")
    if not 0 <= index < torch.cuda.device_count():
        sys.exit(f"make gpu: there is no card {index}; torch finds {torch.cuda.device_count()}, counted from 0.")
    device = kc.explain("softmax", kc.TensorSpec((1,), device=f"cuda:{index}")).call.device
    machine = {"card": torch.cuda.get_device_name(index), "architecture": str(device.arch), "backend": name}
    machine["runtime"] = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return Place(name, f"cuda:{index}"), machine, torch.cuda.mem_get_info(index)[0]


def _workloads(ops: list[str], model: models.Model, tokens: int) -> dict[tuple[str, str], models.Workload]:
    steps = {"prefill": (tokens, tokens), "decode": (1, tokens // 2), "training": (tokens // 2, tokens // 2)}
    return {
        (phase, each.label): each
        for phase, sizes in steps.items()
        for each in models.workloads(model, torch.bfloat16, *sizes, training=phase == "training")
        if each.op in ops and (phase != "training" or each.op in models.WITH_A_BACKWARD_KERNEL)
    }


def main() -> int:
    options, started = _options(), time.monotonic()
    ops, seconds, jobs = list(dict.fromkeys(options.ops or OPS)), 60 * options.minutes, len(os.sched_getaffinity(0))
    if options.interpret:
        place, backend = Place(options.interpret), cards.backend_of(options.interpret)
        model, tokens, depths, dtypes = _TINY, 20, [True], list(DTYPES[:1])
        machine = {"card": f"no card (Triton's interpreter, configured for {options.interpret})"}
        machine["times"] = "the interpreter's, on tiny sizes: they say nothing of any GPU"
    else:
        place, machine, free = _card(options.device)
        backend, jobs = place.name, max(1, min(jobs, int(free // _BYTES_FOR_A_JOB)))
        # 8,192 tokens make every tensor larger than an H100's cache.
        model, tokens, depths, dtypes = models.LLAMA_2, 8192 if free > 16e9 else 2048, [True, False], list(DTYPES)
    kernels = [(op, name) for op in ops for name in cards.kernel_names(backend, op)]
    shards = [Shard(op, (dtype,), quick, name) for quick in depths for op, name in kernels for dtype in dtypes]
    place.prepare()
    try:
        import triton
    except ImportError as error:
        sys.exit(f"make gpu: Triton cannot be imported ({error}); install the version that your torch requires.")
    versions = f"kernel-core {kc.__version__}, torch {torch.__version__}, Triton {triton.__version__}"
    machine |= {"software": f"{versions}, Python {platform.python_version()}", "date": time.strftime("%Y-%m-%d")}
    workloads = _workloads(ops, model, tokens)
    findings = Findings(machine, shards, timings=dict.fromkeys(workloads))

    def save(step: str) -> None:
        """After each step, so that a crash or an outer time limit leaves the report so far."""
        options.report.write_text(markdown(findings), encoding="utf-8")
        print(f"{time.monotonic() - started:4.0f} s  {step}", flush=True)

    def told(shard: Shard, outcome: Outcome) -> None:
        findings.outcomes[shard] = outcome
        verdict = "passed" if not isinstance(outcome, str) and outcome.ok else "FAILED"
        save(f"{shard.op}, {shard.kernel}, {shard.dtypes[0]}, {'quick' if shard.quick else 'all'} cases: {verdict}")

    options.report.parent.mkdir(parents=True, exist_ok=True)
    save(f"checking {machine['card']} with {jobs} processes")
    run_shards(place, shards, jobs, started + _CONFORMANCE_SHARE * seconds, told)

    # These calls go the users' way, through the check on first use.
    os.environ["KERNEL_CORE_GPU_CHECK"] = "1"
    warnings.simplefilter("error", kc.PluginWarning)
    device = torch.device(place.device or "cpu")
    findings.bandwidth.append(benchmark.copy_bandwidth(device))
    for key, workload in workloads.items():
        if time.monotonic() > started + seconds:
            break
        try:
            findings.timings[key] = benchmark.measure(workload, place.name, device)
        except Exception as error:
            findings.timings[key] = f"{type(error).__name__}: {error}"
        save(f"timed {' '.join(key)}")
    print(f"\n{markdown(findings)}\nThis report is in {options.report}.")
    return int(findings.verdict() != "PASSED")


if __name__ == "__main__":
    sys.exit(main())
