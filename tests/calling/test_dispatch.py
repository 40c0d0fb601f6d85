import pytest
import torch

import kernel_core as kc

X, W = torch.ones(2, 8), torch.ones(8)


def test_a_kernel_gets_its_arguments_by_name_with_the_ops_defaults(add_backend):
    add_backend("acme", kc.Kernel("rms_norm", lambda eps, x, offset=9, weight=None: (x, weight, eps, offset)))
    for _ in range(2):
        assert kc.ops.rms_norm(X, W) == (X, W, 1e-6, 0.0)
        assert kc.ops.rms_norm(offset=1, x=X, backend="acme") == (X, None, 1e-6, 1.0)
        assert type(kc.ops.rms_norm(X, None, 1)[2]) is float


def test_a_kernels_exception_reaches_the_caller_with_a_note(add_backend):
    add_backend("acme", kc.Kernel("softmax", lambda x: 1 / 0, name="buggy"))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError) as caught:
            kc.ops.softmax(X)
        (note,) = caught.value.__notes__
        assert "acme/buggy" in note
        assert "float32[2, 8]" in note


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: X.to_sparse(),
        lambda: X.to_sparse_csr(),
        lambda: torch.nested.nested_tensor([W, W[:3]]),
        lambda: torch.nested.nested_tensor([W, W[:3]], layout=torch.jagged),
    ],
    ids=["coo", "csr", "nested", "jagged"],
)
def test_sparse_and_nested_tensors_are_refused(make):
    with pytest.raises(kc.ArgumentError, match=r"rms_norm: argument 'x'.*expected a dense tensor"):
        kc.ops.rms_norm(make())


@pytest.mark.parametrize("left", [0, 200], ids=["freed", "shrunk"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[2:], lambda x: x[:, 1::2], lambda x: x[3].expand(5, 16)])
def test_a_tensor_that_outruns_its_storage_is_refused_even_once_its_signature_is_cached(view, left):
    x = view(torch.ones(4, 16))
    kc.ops.rms_norm(x)
    x.untyped_storage().resize_(left)
    try:
        with pytest.raises(kc.ArgumentError, match=r"'x'.*storage"):
            kc.ops.rms_norm(x)
    finally:
        x.untyped_storage().resize_(256)  # a failure's report would read it


def test_a_quantized_weight_whose_storage_was_freed_is_refused():
    weight = kc.quantize(X)
    kc.ops.quantized_linear(X, weight)
    weight.scales.untyped_storage().resize_(0)
    with pytest.raises(kc.ArgumentError, match=r"'weight'.*storage"):
        kc.ops.quantized_linear(X, weight)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "'x' is missing"),
        ((X,), dict(wieght=W), "unknown argument 'wieght'.*Did you mean 'weight'"),
        ((X, W), dict(weight=W), "'weight' was given twice"),
        ((X, W, 1e-6, 1.0), {}, "4 positional arguments"),
        ((X, W.to("meta")), {}, "'x' is on cpu, 'weight' is on meta"),
        ((kc.TensorSpec([2]),), {}, "only explain"),
        ((X,), dict(backend=[]), "'backend'"),
    ],
)
def test_a_malformed_call_says_what_is_wrong(args, kwargs, message):
    with pytest.raises(kc.ArgumentError, match=message):
        kc.ops.rms_norm(*args, **kwargs)
