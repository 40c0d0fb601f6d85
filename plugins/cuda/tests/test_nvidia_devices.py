"""Detection, with stand-ins for torch's build and for what its driver reports."""

from types import SimpleNamespace

import kernel_core_cuda
import pytest
import torch
from kernel_core_cuda import _devices, _targets

import kernel_core as kc


@pytest.fixture
def machine(monkeypatch):
    """A CUDA build of torch with cards of these capabilities, and the plugin loaded afresh as "fresh"."""
    backend = kc.Backend(**vars(kernel_core_cuda.provides_backend()) | {"name": "fresh"})
    plugin = SimpleNamespace(
        provides_backend=kc.hookimpl(lambda: backend), kernel_for_op=kernel_core_cuda.kernel_for_op
    )

    def build(*capabilities):
        cards = [SimpleNamespace(major=major, minor=minor, multi_processor_count=100) for major, minor in capabilities]
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda d: cards[getattr(d, "index", d)])

    kc.register(plugin)
    with kc.use(only=["fresh", "cpu_ref"]):
        yield build
    kc.unregister(plugin)
    _targets.target_of.cache_clear()


def explained(device, op="gated_activation", tensors=2):
    return kc.explain(op, *[kc.TensorSpec((4, 8), device=device)] * tensors)


@pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="needs a CPU build of torch")
def test_on_a_cpu_build_it_is_listed_with_what_to_install():
    (listed,) = [each for each in kc.backends() if each.name == "cuda"]
    assert not listed.available
    assert "install a CUDA build of torch" in listed.reason
    assert not kc.has_kernel("rms_norm", backend="cuda")
    with pytest.raises(kc.BackendError, match=r"built without CUDA.*would work.*cpu_ref"):
        kc.ops.softmax(torch.ones(2), backend="cuda")


def test_on_a_rocm_build_it_points_to_the_other_plugin(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "kernel-core-rocm" in _devices.why_unavailable()


@pytest.mark.parametrize("visible", ["", "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6"])
def test_hidden_cards_are_a_reason_and_no_crash(machine, monkeypatch, visible):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    why = explained("cuda:0")
    assert why.chosen.backend == "cpu_ref"
    assert f"CUDA_VISIBLE_DEVICES={visible!r}" in str(why)


def test_a_card_named_by_its_uuid_is_served(machine, monkeypatch):
    machine((9, 0))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6")
    assert explained("cuda").chosen.backend == "fresh"


def test_each_card_is_chosen_for_and_configured_by_itself(machine):
    machine((7, 5), (9, 0), (8, 9))
    assert "needs capability 8.0 or higher, and the device has 7.5" in str(explained("cuda:0"))
    assert explained("cuda:0", "linear", 2).chosen.id == "fresh/cublas"
    assert explained("cuda:1").chosen.id == "fresh/triton"
    assert explained("cuda:1").call.device.arch == "sm_90"
    targets = [_targets.target_of(torch.device("cuda", index)) for index in (1, 2)]
    assert [(each.arch, each.tuning.shared_memory) for each in targets] == [("sm_90", 232_448), ("sm_89", 101_376)]


def test_asking_about_a_card_that_is_absent_does_not_break_the_plugin(machine):
    machine((9, 0))
    assert explained("cuda:7").chosen.backend == "cpu_ref"
    assert explained("cuda:0").chosen.backend == "fresh"


@pytest.mark.parametrize(("arch", "capability"), [("sm_80", (8, 0)), ("sm90a", (9, 0)), ("sm_120", (12, 0))])
def test_architectures_can_be_assumed(arch, capability):
    assert kc.explain("softmax", torch.ones(2), assume=f"cuda:{arch}").call.device.capability == capability


@pytest.mark.parametrize("arch", ["", "h100", "gfx942", "sm_9"])
def test_an_unknown_architecture_is_refused_with_examples(arch):
    with pytest.raises(kc.BackendError, match="such as sm_80"):
        kc.explain("softmax", torch.ones(2), assume=f"cuda:{arch}")


def test_an_unknown_card_gets_the_least_configuration_and_is_checked():
    target = _targets.target_for("sm_150", 100)
    assert target.tuning.shared_memory == 99 * 1024
    assert not target.proven
