import pytest
import torch

import kernel_core as kc

X, W = torch.ones(4, 16), torch.ones(16)


def norm(x, weight=None):
    return torch.rms_norm(x, x.shape[-1:], weight, 1e-6)


def reason(*args, **kwargs):
    return kc.explain("rms_norm", *args, backend="acme", **kwargs).candidates[0].reason


@pytest.mark.parametrize(
    ("limit", "within", "beyond", "expected"),
    [
        (dict(dtypes=[torch.float32]), (X, W), (X, W.half()), "weight has dtype float16"),
        (dict(dtypes={"x": [torch.float32]}), (X, W.half()), (X.half(), W), "x has dtype float16"),
        (dict(contiguous=True), (X[:1, :8],), (X[:, :8],), "x is not contiguous"),
        (dict(contiguous=True), (X[:0, ::2],), (X[:, :8].clone(), W[::2]), "weight is not contiguous"),
        (dict(contiguous="last"), (X[:, :8],), (X[:, ::2],), "last dimension of x"),
        (dict(contiguous="last"), (X.T[:, :1],), (X[:, :1].expand(4, 16),), "last dimension of x"),
        (dict(alignment=16), (W[4:],), (W[2:],), "16-byte alignment"),
        (dict(), (X, W), (X, torch.nn.Parameter(W)), "not differentiable"),
        (dict(), (X, W, 1e-6), (X, W, 1e-5), "does not take 'eps'"),
        (dict(accepts=lambda call: call["x"].ndim == 2), (X,), (W,), "declines"),
        (dict(accepts=lambda call: None if call["weight"] else "no weight"), (X, W), (X,), "no weight"),
    ],
)
def test_a_limit_admits_what_is_within_it_and_names_what_is_not(add_backend, limit, within, beyond, expected):
    add_backend("acme", kc.Kernel("rms_norm", norm, **limit))
    assert reason(*within) is None
    assert expected in reason(*beyond)
    with pytest.raises(kc.NoKernelError, match=expected):
        kc.ops.rms_norm(*beyond, backend="acme")


def test_a_list_of_dtypes_leaves_integer_tensors_alone(add_backend):
    add_backend("acme", kc.Kernel("cross_entropy", lambda logits, target: None, dtypes=[torch.float32]))
    assert kc.explain("cross_entropy", X, torch.arange(4)).chosen.backend == "acme"


def test_a_forward_only_kernel_serves_parameters_when_no_gradient_is_needed(add_backend):
    add_backend("acme", kc.Kernel("rms_norm", norm))
    with torch.no_grad():
        assert reason(X, torch.nn.Parameter(W)) is None


def test_a_left_out_parameter_may_be_given_its_default(add_backend, ran):
    add_backend("acme", kc.Kernel("rms_norm", lambda x: norm(x), name="bare"))
    assert ran(kc.ops.rms_norm, X, None, 1e-6, offset=0) == ["acme/bare"]
    assert "does not take 'weight'" in reason(X, W)


@pytest.mark.parametrize(
    ("capability", "accepted"), [((7, 5), False), ((8, 0), True), ((9, 0), True), ((9, 1), False), (None, False)]
)
def test_a_capability_range_is_inclusive(add_backend, capability, accepted):
    add_backend("acme", kc.Kernel("rms_norm", norm, capability=((8, 0), (9, 0))), device_type="xpu")
    assert (reason(X, assume=kc.Device("xpu", capability=capability)) is None) == accepted


def test_every_feature_is_needed_in_whatever_case_it_is_written(add_backend):
    add_backend("acme", kc.Kernel("rms_norm", norm, features=["AVX2", "fma"]))
    assert reason(X, assume=kc.Device("cpu", features=["avx2", "FMA", "f16c"])) is None
    assert "needs fma," in reason(X, assume=kc.Device("cpu", features="avx2"))


def test_a_kernel_may_keep_to_one_device_type_of_its_backend(add_backend):
    add_backend("acme", kc.Kernel("rms_norm", norm, device_type="xpu"), device_type="any")
    assert reason(X, assume=kc.Device("xpu")) is None
    assert reason(X) == "serves xpu devices, not cpu"
