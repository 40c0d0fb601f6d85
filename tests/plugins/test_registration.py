from types import SimpleNamespace

import pytest
import torch

import kernel_core as kc


def softmax(x, dim=-1):
    return x.softmax(dim)


def test_registering_and_unregistering_reach_cached_calls(add_backend, ran):
    x = torch.ones(3)
    before = ran(kc.ops.softmax, x)
    plugin = add_backend("acme", kc.Kernel("softmax", softmax))
    kc.register(plugin)
    assert ran(kc.ops.softmax, x) == ["acme/softmax"]
    kc.unregister(plugin)
    assert ran(kc.ops.softmax, x) == before
    with pytest.raises(kc.BackendError, match="not a registered plugin"):
        kc.unregister(plugin)


def test_a_taken_name_and_a_thing_without_hooks_are_refused(add_backend):
    add_backend("my-acme")
    with pytest.raises(kc.BackendError, match="already registered"):
        add_backend("My_Acme")
    with pytest.raises(kc.ArgumentError, match="provides_backend"):
        kc.register(SimpleNamespace())


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (kc.Kernel("softmax", lambda input: input), "unknown parameter 'input'"),
        (kc.Kernel("softmax", lambda dim=-1: dim), "lacks the parameter 'x'"),
        (kc.Kernel("softmax", lambda x, /: x), "by position only"),
        (kc.Kernel("softmax", softmax, dtypes={"y": torch.float32}), "'y', which is not a tensor parameter"),
    ],
)
def test_a_kernel_that_does_not_fit_its_op_is_caught_before_it_runs(add_backend, ran, kernel, cause):
    add_backend("acme", kc.Kernel("softmax", softmax), kernel)
    with pytest.warns(kc.PluginWarning, match=cause):
        assert not ran(kc.ops.softmax, torch.ones(3))[0].startswith("acme")


def test_a_backend_for_other_hardware_is_asked_nothing(add_backend):
    asked = []
    add_backend("acme", device_type="xpu", unavailable=lambda: asked.append(1), describe_device=asked.append)
    kc.ops.softmax(torch.ones(3))
    assert asked == []


def test_a_bad_device_description_costs_only_its_plugin(add_backend):
    add_backend("acme", describe_device=lambda device: kc.Device("cpu", vendor=0x8086))
    with pytest.warns(kc.PluginWarning, match="'vendor'"):
        assert kc.ops.softmax(torch.zeros(2)).tolist() == [0.5, 0.5]


GOOD = {
    kc.Backend: dict(name="acme", device_type="cpu"),
    kc.Kernel: dict(op="softmax", fn=softmax),
    kc.Device: dict(type="cuda"),
    kc.TensorSpec: dict(shape=(2, 3)),
    kc.QuantizedSpec: dict(shape=(2, 3)),
}
BAD = {
    kc.Backend: dict(name="cpu", device_type="CUDA", vendor=3, priority=float("nan"), unavailable=True, version=1),
    kc.Kernel: dict(
        fn=None, name="a/b", priority=float("nan"), dtypes=["float32"], contiguous="first", alignment=48,
        features=None, capability=(8, 0), device_type=torch.device("cpu"), accepts="yes",
    ),
    kc.Device: dict(type="rocm", index="0", vendor=3, arch=90, capability=9.0, features=[1]),
    kc.TensorSpec: dict(shape=(-1,), strides=(1,), dtype="float32", device="gpu", alignment=None),
    kc.QuantizedSpec: dict(shape=(3,), bits=5, group_size=0, device="gpu"),
}  # fmt: skip


@pytest.mark.parametrize(("record", "field"), [(record, field) for record in BAD for field in BAD[record]])
def test_a_bad_field_of_a_record_is_named(record, field):
    with pytest.raises(kc.ArgumentError, match=f"{record.__name__}: argument '{field}'"):
        record(**GOOD[record] | {field: BAD[record][field]})
