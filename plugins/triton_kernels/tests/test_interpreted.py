"""The plugins' own kernels, launchers and configurations, under Triton's interpreter."""

import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from gpu_check.conformance import DTYPES, OPS, Place, Shard, run_shards

pytestmark = pytest.mark.emulated

ROOT = Path(__file__).parents[3]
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


def test_make_gpu_works_offline_where_kernel_core_is_not_installed(tmp_path):
    environment = runpy.run_path(str(ROOT / "tests/clean_environment.py"))["CleanEnvironment"](tmp_path)
    for carried in ("pluggy", "rich", "importlib_metadata", "pip", "setuptools", "packaging"):
        (tmp_path / "borrowed" / carried).unlink()
    # As on a cluster: torch comes by way of PYTHONPATH, beside a `packaging` that is too old for setuptools.
    (tmp_path / "borrowed/packaging.py").touch()
    next(tmp_path.glob("venv/lib/*/site-packages/borrowed.pth")).unlink()
    make = ["make", f"-C{ROOT}", f"GPU_WHEELS={tmp_path}/wheels", f"GPU_WORK={tmp_path}/work"]
    subprocess.run([*make, f"PYTHON={sys.executable}", "gpu-wheels"], check=True)  # only this step may reach an index
    assert sum(each.stat().st_size for each in (tmp_path / "wheels").iterdir()) < 10e6

    options = [f"GPU_REPORT={tmp_path}/report.md", "GPU_OPTIONS=--interpret sm_80 --minutes 60"]  # CI may be slow
    offline = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "KERNEL_CORE_"))}
    command = [*make, "gpu", f"PYTHON={environment.scripts}/python", *options]
    subprocess.run(command, env=offline | {"PIP_NO_INDEX": "1", "PYTHONPATH": f"{tmp_path}/borrowed"}, check=True)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert report.startswith("# kernel-core on no card (Triton's interpreter, configured for sm_80): PASSED")
    for op in OPS:
        assert all(f"| {phase:8} | {op} " in report for phase in ("prefill", "decode"))
