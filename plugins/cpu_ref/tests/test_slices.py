"""The definitions that hold only a slice of a float weight, or a block of logits, at a time."""

import pytest
import torch
import torch.nn.functional as F
from kernel_core_cpu_ref import _loss, _quantized
from kernel_core_cpu_ref._experts import experts
from torch.testing import assert_close

import kernel_core as kc

GENERATOR = torch.Generator().manual_seed(0)
X, WEIGHT, BIAS = (torch.randn(shape, dtype=torch.float64, generator=GENERATOR) for shape in [(7, 40), (70, 40), (70,)])
CODES = kc.quantize(WEIGHT, bits=4)
TARGET = torch.tensor([3, -100, 69, 0, 17, -100, 40])
# Each call, and the same in plain torch.
CALLS = {
    "quantized_linear": (
        lambda x, bias: _quantized.quantized_linear(x, CODES, bias).sin(),
        lambda x, bias: F.linear(x, CODES.dequantize(x.dtype), bias).sin(),
    ),
    "a quantized head": (
        lambda x, bias: _loss.linear_cross_entropy(x, CODES, TARGET, bias),
        lambda x, bias: F.cross_entropy(F.linear(x, CODES.dequantize(x.dtype), bias), TARGET),
    ),
    "a capped head that learns": (
        lambda x, bias: _loss.linear_cross_entropy(x, WEIGHT * bias[0], TARGET, softcap=4.0, reduction="none"),
        lambda x, bias: F.cross_entropy(4 * torch.tanh(x @ WEIGHT.T * bias[0] / 4), TARGET, reduction="none"),
    ),
}
each_call = pytest.mark.parametrize(("call", "plain"), CALLS.values(), ids=CALLS)


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    monkeypatch.setattr(_quantized, "_SLICE_ELEMENTS", 32 * 40)
    monkeypatch.setattr(_loss, "_BLOCK_ELEMENTS", 3 * 70)


def leaves():
    return X.clone().requires_grad_(), BIAS.clone().requires_grad_()


def floats_saved(call):
    sizes = []

    def note(tensor):
        sizes.append(tensor.numel() * (tensor.dtype == torch.float64))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    return sum(sizes)


@each_call
def test_values_and_all_derivatives_are_those_of_the_whole(call, plain):
    assert_close(call(*leaves()), plain(X, BIAS))
    assert torch.autograd.gradcheck(call, leaves(), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, leaves(), fast_mode=True)
    assert_close(torch.func.jacrev(call)(X, BIAS), torch.func.jacrev(plain)(X, BIAS))


def test_no_derivative_of_a_quantized_product_saves_floats():
    x, grad = leaves()[0], torch.ones(7, 70, dtype=torch.float64, requires_grad=True)
    assert not floats_saved(lambda: torch.autograd.grad(_quantized.quantized_linear(x, CODES), x, grad, True, True))


def test_quantized_experts_save_less_than_one_expert():
    gate_up, down = kc.quantize(WEIGHT[:64]), kc.quantize(torch.ones(80, 16))
    assert floats_saved(lambda: experts(leaves()[0][:1], gate_up, down, torch.tensor([[1]]), X[:1, :1])) < 40 * 16


def test_the_loss_saves_fewer_floats_than_its_logits():
    assert floats_saved(lambda: _loss.linear_cross_entropy(leaves()[0], CODES, TARGET)) < 7 * 70


def test_a_write_to_the_codes_before_backward_is_an_error():
    codes = kc.quantize(WEIGHT)
    out = _quantized.quantized_linear(leaves()[0][None], codes).mul_(2)
    codes.scales.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


def test_an_ignored_row_reaches_no_gradient():
    x, weight = X.index_fill(0, torch.tensor(1), torch.nan).requires_grad_(), WEIGHT.clone().requires_grad_()
    for target in (TARGET, torch.full((7,), -100)):
        grads = torch.autograd.grad(_loss.linear_cross_entropy(x, weight, target), (x, weight))
        assert all(each.isfinite().all() for each in grads)


@pytest.mark.slow
@each_call
def test_they_compile_and_export(call, plain):
    class Model(torch.nn.Module):
        def forward(self, x, bias):
            return call(x, bias)

    given = leaves()
    expected = torch.autograd.grad(plain(*given).sum(), given)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for traced in (compiled, torch.export.export(Model(), given).module()):
        assert_close(torch.autograd.grad(traced(*given).sum(), given), expected)


@pytest.mark.parametrize("outputs", [5, 70])
def test_batched_first_and_second_derivatives_pass_through_one_slice_or_several(outputs):
    torch.manual_seed(0)
    weight, x = kc.quantize(torch.randn(outputs, 32) / 8), torch.randn(2, 32, dtype=torch.float64)
    ours = lambda x: kc.ops.quantized_linear(x, weight, backend="cpu_ref").sin().sum(1)  # noqa: E731
    plain = lambda x: (x @ weight.dequantize(torch.float64).T).sin().sum(1)  # noqa: E731
    jacobian, hessian = torch.autograd.functional.jacobian, torch.autograd.functional.hessian
    torch.testing.assert_close(jacobian(ours, x, vectorize=True), jacobian(plain, x))
    torch.testing.assert_close(
        hessian(lambda x: ours(x).sum(), x, vectorize=True), hessian(lambda x: plain(x).sum(), x, vectorize=True)
    )
