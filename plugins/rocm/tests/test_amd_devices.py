"""Detection, with stand-ins for torch's build and for what its driver reports."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from kernel_core_rocm import _devices, _targets

import kernel_core as kc


@pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="needs a CPU build of torch")
def test_on_a_cpu_build_it_is_listed_with_what_to_install():
    (listed,) = [each for each in kc.backends() if each.name == "rocm"]
    assert not listed.available
    assert "install a ROCm build of torch" in listed.reason


def test_a_card_that_looks_like_an_h100_gets_only_rocm_kernels():
    code = """
import types, torch, kernel_core as kc
card = types.SimpleNamespace(major=9, minor=0, gcnArchName="gfx90a:sramecc+:xnack-")
torch.version.hip, torch.version.cuda = "7.0", None
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.cuda.get_device_properties = lambda index: card
why = kc.explain("add_rms_norm", *[kc.TensorSpec((4, 8), device="cuda:0")] * 2)
print(why.chosen.id, why.call.device, why.call.device.capability, kc.has_kernel("softmax", backend="cuda"))
print(*[each.reason for each in why.candidates if each.backend == "cuda"])
"""
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert lines == ["rocm/triton cuda:0 (amd gfx90a) (9, 0) False", "serves nvidia devices, not amd"]


@pytest.mark.parametrize("variable", ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"])
def test_hidden_cards_are_a_reason_that_names_the_variable(monkeypatch, variable):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv(variable, "")
    assert f"{variable}=''" in _devices.why_unavailable()


def test_each_card_is_configured_by_itself(monkeypatch):
    names = ["gfx942:sramecc+:xnack-", "gfx950", "gfx1100", "gfx1201"]
    cards = [SimpleNamespace(gcnArchName=name, multi_processor_count=100) for name in names]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])
    targets = [_targets.target_of.__wrapped__(torch.device("cuda", index)) for index in range(4)]
    assert [(each.arch, each.tuning.warp_size, each.tuning.shared_memory // 1024) for each in targets] == [
        ("gfx942", 64, 64),
        ("gfx950", 64, 160),
        ("gfx1100", 32, 64),
        ("gfx1201", 32, 64),
    ]


@pytest.mark.parametrize("arch", ["gfx900", "gfx906", "gfx90c", "gfx1030"])
def test_a_card_without_matrix_cores_gets_only_torchs_routes(arch):
    x = torch.ones(4, 8)
    assert f"needs matrix_cores, which this {arch} device lacks" in str(kc.explain("softmax", x, assume=f"rocm:{arch}"))
    assert kc.explain("linear", x, x, assume=f"rocm:{arch}").chosen.id == "rocm/rocblas"


def test_a_name_that_cannot_be_read_is_a_card_without_features():
    assert not _devices.described("gfx9-generic").features


@pytest.mark.parametrize("arch", ["", "mi300", "sm_90", "gfx9"])
def test_an_unknown_architecture_is_refused_with_examples(arch):
    with pytest.raises(kc.BackendError, match="such as gfx90a"):
        kc.explain("softmax", torch.ones(2), assume=f"rocm:{arch}")
