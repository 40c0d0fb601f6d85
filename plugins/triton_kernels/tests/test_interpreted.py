"""The plugins' own kernels, launchers and configurations, under Triton's interpreter."""

import os
import time
from pathlib import Path

import pytest
import torch
from gpu_check.conformance import DTYPES, OPS, Place, Shard, run_shards

pytestmark = pytest.mark.emulated

# Every case once for each plugin, and the quick cases for float32 and the Radeon configuration.
RUNS = [
    ("sm_90", (torch.bfloat16,), False),
    ("gfx942", (torch.float16,), False),
    ("gfx1100", (torch.float32,), True),
]
if "KC_ALL_CASES" in os.environ:
    RUNS = [(arch, DTYPES, False) for arch in ("sm_80", "sm_90", "gfx942", "gfx950", "gfx1100")]


@pytest.mark.parametrize(("arch", "dtypes", "quick"), RUNS, ids=[run[0] for run in RUNS])
@pytest.mark.parametrize("op", OPS)
def test_conformance(op, arch, dtypes, quick, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))  # for the server that forks the shards
    # Its many cases take as long as all the other ops' together.
    quick = quick or (op == "quantized_linear" and arch != "sm_90" and "KC_ALL_CASES" not in os.environ)
    reports = []
    run_shards(
        Place(arch), [Shard(op, dtypes, quick)], 1, time.monotonic() + 3600, lambda _, each: reports.append(each)
    )
    (report,) = reports
    assert getattr(report, "ok", False), str(report)
    for result in report.results:
        assert result.gradients or op.startswith("quantized") or result.kernel.endswith(("/decode", "/tiled"))
        # Only a kernel for some kinds of shapes may leave cases to another.
        assert not result.declined or result.kernel.endswith(("/decode", "/sdpa")), result


def test_what_conformance_does_not_cover(python):
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("within_the_interpreter.py"))
