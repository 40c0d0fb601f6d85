"""The GPU kernels' quick cases, for `make test-triton` alone: elsewhere `test_interpreted.py` runs more of them."""

import time

import pytest
import torch
from gpu_check.conformance import OPS, Place, Shard, run_shards


@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_90", torch.bfloat16), ("gfx942", torch.float16)], ids=["sm_90", "gfx942"]
)
@pytest.mark.parametrize("op", OPS)
def test_conformance(op, arch, dtype):
    reports = []
    shards, deadline = [Shard(op, (dtype,), quick=True)], time.monotonic() + 3600
    run_shards(Place(arch), shards, 1, deadline, lambda _, each: reports.append(each))
    (report,) = reports
    assert getattr(report, "ok", False), str(report)
    assert any(result.status == "passed" for result in report.results), str(report)
