import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import kernel_core as kc

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def spec(device, **options):
    return kc.TensorSpec((8,), device=device, **options)


@pytest.fixture
def gpu_backend(add_backend):
    """Two cards that differ, and a kernel for the newer one."""

    def describe(device):
        return kc.Device("cuda", device.index, capability=(9 if device.index else 7, 0))

    def norm(x, weight=None):
        return x

    kernels = [kc.Kernel("rms_norm", norm, name="new", capability=((9, 0), None), priority=1)]
    add_backend("gpu", *kernels, kc.Kernel("rms_norm", norm, name="old"), device_type="cuda", describe_device=describe)


def test_each_call_is_chosen_for_its_own_device(gpu_backend):
    chosen = [kc.explain("rms_norm", spec(device)).chosen for device in ("cuda:0", "cpu", "cuda:1")]
    assert [each.backend for each in chosen] == ["gpu", "cpu_simd", "gpu"]
    assert (chosen[0].name, chosen[2].name) == ("old", "new")


def test_pinned_tensors_count_as_cpu_until_a_gpu_is_named(gpu_backend):
    pinned = spec("cpu", pinned=True)
    assert kc.explain("rms_norm", pinned, spec("cpu")).call.device.type == "cpu"
    joined = kc.explain("rms_norm", pinned, spec("cuda:1"))
    assert (joined.chosen.id, joined.call["x"].device) == ("gpu/new", torch.device("cuda:1"))
    assert kc.explain("rms_norm", pinned, pinned, device_type="cuda").chosen.backend == "gpu"


@pytest.mark.parametrize(
    ("x", "weight", "device_type"),
    [("cuda:0", "cpu", None), ("cuda:0", "cuda:1", None), ("cpu", "cpu", "cuda"), ("cuda:0", "cuda:0", "cpu")],
)
def test_any_other_mix_names_each_arguments_device(x, weight, device_type):
    message = f"'x' is on {x}, 'weight' is on {weight}"
    with pytest.raises(kc.ArgumentError, match=message):
        kc.explain("rms_norm", spec(x), spec(weight), device_type=device_type)
    with FakeTensorMode(), pytest.raises(kc.ArgumentError, match=message):
        kc.ops.rms_norm(torch.empty(8, device=x), torch.empty(8, device=weight), device_type=device_type)


def test_fake_gpu_tensors_stay_on_their_device(gpu_backend, ran):
    with FakeTensorMode():
        x = torch.empty(2, 8, device="cuda:1")
        assert ran(kc.ops.rms_norm, x, device_type="cuda") == ["cpu_ref/torch"]
        assert kc.ops.softmax(x).device == x.device


@pytest.mark.parametrize(("given", "message"), [("cdua", "Did you mean 'cuda'"), ("rocm", "'cuda'"), (0, "int 0")])
def test_a_bad_device_type_is_refused(given, message):
    with pytest.raises(kc.ArgumentError, match=f"'device_type'.*{message}"):
        kc.ops.rms_norm(torch.ones(8), device_type=given)


def test_get_kernel_keeps_its_device_type(gpu_backend):
    assert kc.get_kernel("rms_norm", device_type="cpu")(torch.ones(8)).shape == (8,)
    with pytest.raises(kc.ArgumentError, match="device_type is 'cuda'"):
        kc.get_kernel("rms_norm", device_type="cuda")(torch.ones(8))


def test_without_tensors_the_default_device_decides():
    @kc.define_op("placement::steps")
    def steps(count: int) -> torch.Tensor:
        return torch.arange(count)

    assert steps(3).device.type == "cpu"
    with torch.device("meta"):
        assert kc.explain(steps, 3).call.device.type == "meta"
        assert (steps(3).device.type, steps(3, device_type="cpu").device.type) == ("meta", "cpu")


@pytest.mark.parametrize("op", kc.ops.__all__)
def test_the_default_device_does_not_move_a_call_with_tensors(op):
    from kernel_core.testing import assert_matches, samples

    _, given = next(samples(op))
    with torch.device("meta"):
        result = getattr(kc.ops, op)(**given)
    assert_matches(op, result, **given)


@needs_gpu
@pytest.mark.filterwarnings("ignore::kernel_core.FallbackWarning")
def test_real_pinned_tensors_join_a_gpu():
    x, weight = torch.randn(4, 64), torch.randn(64)
    expected = kc.ops.rms_norm(x.pin_memory(), weight)
    assert expected.device.type == "cpu"
    for result in (kc.ops.rms_norm(x.cuda(), weight.pin_memory()), kc.ops.rms_norm(x.pin_memory(), weight.cuda())):
        torch.testing.assert_close(result, expected.cuda())
    assert kc.ops.rms_norm(x.pin_memory(), device_type="cuda").is_cuda
    with pytest.raises(kc.ArgumentError, match="'weight' is on cpu"):
        kc.ops.rms_norm(x.cuda(), weight)
