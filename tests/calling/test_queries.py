import pytest
import torch

import kernel_core as kc

KERNEL = kc.Kernel("softmax", lambda x: x.softmax(-1), name="k", dtypes=[torch.float32])


@pytest.fixture(autouse=True)
def _backends(add_backend):
    add_backend("acme", KERNEL, priority=1, version="3.1")
    add_backend("far", KERNEL, device_type="xpu", unavailable=lambda: "no driver")


def test_backends_describes_each():
    found = {each.name: each for each in kc.backends()}
    assert found["acme"] == kc.BackendInfo("acme", "cpu", True, None, "3.1", ("softmax",))
    assert found["far"] == kc.BackendInfo("far", "xpu", False, "no driver", None, ())
    assert set(found["cpu_ref"].ops) == set(kc.ops.__all__)


def test_has_kernel_answers_without_raising():
    names = ["acme", "acme/k", "cpu", None, "far", "acme/other", "unheard_of"]
    assert [kc.has_kernel("softmax", backend=name) for name in names] == [True] * 4 + [False] * 3
    assert not kc.has_kernel("rope", backend="acme")
    assert not kc.has_kernel("softmax", backend="acme", device_type="xpu")


def test_get_kernel_keeps_to_its_backend(ran):
    softmax = kc.get_kernel("softmax", backend="acme")
    assert ran(softmax, torch.ones(2)) == ["acme/k"]
    with pytest.raises(kc.NoKernelError, match="float64"):
        softmax(torch.ones(2).double())
    with pytest.raises(kc.NoKernelError, match="has no kernel for rope"):
        kc.get_kernel("rope", backend="acme")


@pytest.mark.parametrize(
    ("backend", "cause"), [("acne", "Did you mean 'acme'"), ("far", "no driver"), ("acme/x", "Its kernels: acme/k")]
)
def test_a_backend_that_cannot_run_is_an_error_naming_those_that_can(backend, cause):
    message = f"{cause}.*would work:.*cpu_ref.*acme"
    with pytest.raises(kc.BackendError, match=message):
        kc.get_kernel("softmax", backend=backend)
    with pytest.raises(kc.BackendError, match=message):
        kc.ops.softmax(torch.ones(2), backend=backend)


@pytest.mark.parametrize("ask", [kc.get_kernel, kc.has_kernel, kc.explain, lambda name: getattr(kc.ops, name)])
def test_an_unknown_op_offers_close_matches(ask):
    with pytest.raises(kc.UnknownOpError, match="Did you mean 'rms_norm'"):
        ask("rmsnorm")
