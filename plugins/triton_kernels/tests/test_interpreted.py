"""The plugins' own kernels, launchers and configurations, under Triton's interpreter."""

import os
import time
from pathlib import Path

import pytest
import torch
from gpu_check.conformance import DTYPES, OPS, Place, Shard, run_shards

pytestmark = pytest.mark.emulated

# Every case once for each plugin, or for the slow ops once in all; the quick cases for float32 and the Radeon's tiles.
SLOW = (
    "quantized_linear",
    "linear_cross_entropy",
    "norm_linear",
    "norm_qkv",
    "linear_add",
    "mlp_block",
    "attention_block",
)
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
    quick = quick or (op in SLOW and arch != "sm_90" and "KC_ALL_CASES" not in os.environ)
    reports = []
    run_shards(
        Place(arch), [Shard(op, dtypes, quick)], 1, time.monotonic() + 3600, lambda _, each: reports.append(each)
    )
    (report,) = reports
    assert getattr(report, "ok", False), str(report)
    for result in report.results:
        name = result.kernel.partition("/")[2]
        # Torch has the loss in float32 only.
        assert result.status == "passed" or (op, name) == ("cross_entropy", "torch"), result
        if name == "triton" or op == "quantized_linear" or (op, name) == ("linear", "cublas"):
            assert result.gradients or op == "quantized_matmul", result
        # The others are for some kinds of call.
        if name == "triton" or (name == "tiled" and op in ("attention", "cached_attention", "quantized_linear")):
            assert not result.declined, result


@pytest.mark.parametrize("file", ["within_the_interpreter.py", "decoding_in_the_interpreter.py"])
def test_what_conformance_does_not_cover(python, file):
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name(file))
