"""Ops give contiguous results and torch often does not. That never shows."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

X = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def normed(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def attended(x):
    return functional.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3)


def last(x):
    return x.permute(0, 3, 1, 2)


def zeroed(x, view):
    view(x)[::2] = 0
    return x.sum(-1).contiguous()


CODES = {
    "a write to a copy": lambda m, x: zeroed(normed(x.transpose(1, 2)) + 1, torch.flatten),
    "a write to a view": lambda m, x: zeroed((attended(x) + 1).transpose(1, 2), torch.flatten),
    "a write to a view that must be one": lambda m, x: zeroed((attended(x) + 1).transpose(1, 2), lambda t: t.view(-1)),
    "a write after contiguous": lambda m, x: zeroed(normed(x.transpose(1, 2)) + 1, torch.Tensor.contiguous),
    "a dropout": lambda m, x: functional.dropout(normed(x.transpose(1, 2)), 0.5).contiguous(),
    "a result of attention": lambda m, x: attended(x).transpose(1, 2),
    "a result of a norm": lambda m, x: normed(x) + 1,
    "a join with channels last": lambda m, x: torch.cat([functional.silu(last(x)) * last(x).cos(), last(x)], 1),
    "a copy of the input": lambda m, x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "a copy of a result": lambda m, x: m.linear(x).transpose(1, 2).contiguous().transpose(1, 2),
}


@pytest.mark.parametrize("name", CODES)
def test_values_and_strides_are_the_stock_ones(name, twins):
    def run(model, x):
        torch.manual_seed(0)
        out = model(x)
        return out, out.stride(), out.data_ptr() == x.data_ptr()

    stock, model = twins(CODES[name])
    for x in (X, X.transpose(0, 2).contiguous().transpose(0, 2)) if "result of a norm" in name else (X,):
        assert_close(run(model, x), run(stock, x))
        assert model.status().startswith("replayed as")


@pytest.mark.parametrize(
    "code",
    [
        lambda m, x: normed(x[:, 1:]) + 1,
        lambda m, x: m.linear(normed(x.transpose(1, 2))),
        lambda m, x: normed(x.transpose(1, 2)).contiguous(),
        lambda m, x: functional.dropout(normed(x), 0.5),
    ],
)
def test_an_op_runs_where_the_order_is_the_same_or_cannot_show(code, twins):
    _, model = twins(code)
    for x in (X, X[:, :, ::2]):
        model(x)
        assert "rms_norm" in model.status() or "norm_linear" in model.status()
