"""What a replayed layer keeps for its backward pass."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernel_core as kc


@pytest.fixture(autouse=True)
def _without_gradients():
    """These tests have them, and must not fall back."""
    with kc.use(strict=True):
        yield


def normed(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def after_norm(self, x):
    return self.linear(normed(x))


def after_layer_norm(self, x):
    return self.linear(functional.layer_norm(x, (4,)))


def after_gate(self, x):
    return self.linear(functional.silu(x) * x)


def written_between(self, x):
    hidden = normed(x) * self.linear.bias
    hidden += 1
    return self.linear(hidden)


def rows():
    return torch.randn(2, 50, 4, generator=torch.Generator().manual_seed(1)).requires_grad_()


def large_storages(model, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        model(x)
    return {each.untyped_storage().data_ptr() for each in saved if each.numel() >= x.numel()}


def gradients(model, run, order):
    x = rows()
    learning = [x, *model.parameters()]
    found = torch.autograd.grad(run(model, x).sin().sum(), learning, create_graph=order == 2)
    return found if order == 1 else torch.autograd.grad(sum(each.square().sum() for each in found), learning)


@pytest.mark.parametrize("code", [after_norm, after_layer_norm, after_gate])
def test_a_cheap_result_is_not_kept(twins, code):
    (stock, ours), x = twins(code), rows()
    assert large_storages(ours, x) == {x.untyped_storage().data_ptr()}
    assert len(large_storages(stock, x)) > 1


@pytest.mark.parametrize("code", [after_norm, after_layer_norm, after_gate, written_between])
@pytest.mark.parametrize(
    ("run", "order"),
    [
        (lambda model, x: model(x), 1),
        (lambda model, x: model(x), 2),
        (lambda model, x: checkpoint(model, x, use_reentrant=False), 1),
        (lambda model, x: checkpoint(model, x, use_reentrant=False), 2),
    ],
)
def test_the_gradients_are_the_stock_ones(twins, code, run, order):
    stock, ours = twins(code)
    for found, expected in zip(gradients(ours, run, order), gradients(stock, run, order), strict=True):
        assert_close(found, expected, rtol=1e-4, atol=1e-5 * expected.abs().max())
    assert ours.status().startswith("replayed as")


def test_a_result_that_leaves_the_layer_is_kept_as_it_then_is(twins):
    def code(self, x):
        hidden = normed(x)
        return self.linear(hidden), hidden

    _, ours = twins(code)
    (_, hidden), weight = ours(rows()), torch.ones(3, 4, requires_grad=True)
    hidden.data.fill_(1)
    kc.ops.linear(hidden, weight).sum().backward()
    assert_close(weight.grad, torch.full((3, 4), 100.0))


def test_a_write_to_the_source_before_backward_is_an_error(twins):
    _, ours = twins(after_norm)
    x = rows().clone()
    loss = ours(x).sum()
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, ours.layers[0].linear.weight)


@pytest.mark.parametrize(
    ("code", "op"),
    [
        (lambda self, x: self.linear(self.linear.bias * normed(x)), "rms_norm"),
        (lambda self, x: self.linear(functional.silu(x) * self.linear(x * 2)), "gated_activation"),
    ],
)
def test_the_caller_may_write_to_a_constant_that_torch_would_not_save(twins, code, op):
    found = []
    for model in (models := twins(code)):
        x = rows().detach()
        found.append(torch.autograd.grad(x.add_(model(x)).sin().sum(), list(model.parameters())))
    assert_close(*found, rtol=1e-4, atol=1e-4)
    assert op in models[1].status()


def test_code_that_centres_its_input_may_write_to_it(twins):
    def code(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return x.add_(self.linear(centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5)))

    found = []
    for model in (models := twins(code)):
        x = rows()
        found.append(torch.autograd.grad(model(x * 2).sin().sum(), [x, *model.parameters()]))
    assert_close(*found, rtol=1e-4, atol=1e-4)
    assert "layer_norm" in models[1].status()


@pytest.mark.parametrize("inside", [False, True])
def test_code_that_norms_a_wider_copy_may_write_to_its_input(twins, inside):
    def code(self, x):
        change = self.linear(normed(x.float()).to(x.dtype))
        return x.add_(change) if inside else change

    def run(model, x):
        x = x.bfloat16()
        return model(x) if inside else x.add_(model(x))

    stock, ours = (each.bfloat16() for each in twins(code))
    for found, expected in zip(gradients(ours, run, 1), gradients(stock, run, 1), strict=True):
        assert_close(found, expected, rtol=0.02, atol=0.03 * expected.abs().max().item())
    assert "rms_norm" in ours.status()
