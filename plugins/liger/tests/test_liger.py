import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from kernel_core_liger import _library, _norms

import kernel_core as kc

HERE = Path(__file__).parent


def python(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KERNEL_CORE_")}
    result = subprocess.run([sys.executable, *arguments], env=inherited | variables, capture_output=True, text=True)
    assert result.returncode == 0, f"{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    return result.stdout


@pytest.mark.emulated
def test_the_kernels_in_tritons_interpreter():
    harness = str(HERE.parents[1] / "triton_kernels")
    tests = HERE / "liger_in_the_interpreter.py"
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", tests, PYTHONPATH=harness, OMP_NUM_THREADS="1")


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_explaining_imports_neither_liger_nor_triton():
    code = """
import sys, kernel_core as kc
print(*[each.reason for each in kc.backends() if each.name == "liger"])
print(kc.explain("rms_norm", kc.TensorSpec((2, 8)), assume="cuda:sm_90", backend="liger").chosen.id)
print({"triton", "liger_kernel"} & sys.modules.keys())
"""
    reason, *rest = python("-c", code, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="").splitlines()
    assert reason.endswith("finds no NVIDIA or AMD GPU")
    assert rest == ["liger/triton", "set()"]


@pytest.fixture
def installed(monkeypatch):
    """Stands in for a machine with a GPU, a compiler and this version of liger-kernel."""

    def install(version):
        def look_up(name):
            if version is None:
                raise metadata.PackageNotFoundError(name)
            return version

        monkeypatch.setattr(metadata, "version", look_up)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("CC", "cc")
    return install


@pytest.mark.parametrize(
    ("version", "reason"), [(None, "is not installed"), ("0.8.6", "is at 0.8.6"), ("0.9.0", "is at 0.9.0")]
)
def test_a_missing_or_other_liger_is_the_reason(installed, version, reason):
    installed(version)
    assert reason in _library.why_unavailable()


def test_with_a_gpu_and_liger_it_needs_only_a_compiler(installed, monkeypatch, tmp_path):
    installed("0.8.12")
    assert _library.why_unavailable() is None
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "C compiler" in _library.why_unavailable()


def test_a_liger_that_cannot_be_imported_leaves_the_call_to_the_next_kernel(monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel.ops.rms_norm", None)
    with kc.use(kernels=_norms.KERNELS, only=["cpu_ref"]), kc.trace() as trace:
        kc.ops.rms_norm(torch.ones(2, 8))
    assert "liger-kernel cannot be imported" in trace.records[0].fallback


def spec(*shape, **options):
    return kc.TensorSpec(shape, **options)


@pytest.mark.parametrize("hardware", ["cuda:sm_90", "rocm:gfx942"])
def test_it_runs_before_the_vendors_backend_only_if_preferred(hardware):
    def chosen(**settings):
        with kc.use(**settings):
            return kc.explain("rms_norm", spec(2, 8, requires_grad=True), assume=hardware).chosen.backend

    vendor = hardware.partition(":")[0]
    assert [chosen(), chosen(prefer="liger"), chosen(disable=vendor)] == [vendor, "liger", "liger"]


@pytest.mark.parametrize(
    ("op", "within", "change", "reason"),
    [
        ("rms_norm", dict(x=spec(2, 65_536)), dict(x=spec(2, 65_537)), "wider than 65,536"),
        ("layer_norm", dict(x=spec(2**22 - 1, 8)), dict(x=spec(2**22, 8)), "more than 4,194,303 rows"),
        ("gated_activation", dict(gate=spec(8), up=spec(8)), dict(activation="gelu"), "only silu and gelu_tanh"),
        ("rope", dict(x=spec(512, 1, 128), cos=spec(64), sin=spec(64)), dict(x=spec(513, 1, 128)), "65,536 features"),
        ("rope", dict(x=spec(8), cos=spec(4), sin=spec(4)), dict(sin=spec(4, requires_grad=True)), "no gradient"),
        (
            "cross_entropy",
            dict(logits=spec(1, 262_144), target=spec(1, dtype=torch.int64)),
            dict(logits=spec(1, 2**31)),
            "wider",
        ),
    ],
)
def test_a_call_beyond_a_limit_is_declined_with_the_reason(op, within, change, reason):
    assert kc.explain(op, **within, assume="cuda:sm_90", backend="liger").chosen.id == "liger/triton"
    (candidate,) = kc.explain(op, **within | change, assume="cuda:sm_90", backend="liger").candidates
    assert reason in candidate.reason
