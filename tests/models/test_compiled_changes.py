"""Under torch.compile an op stands for a module only while the module's code comes down to it."""

import copy
import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernel_core as kc

X = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))
GAIN = 1


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.options = nn.Parameter(torch.rand(8)), {"eps": 1e-6}

    def inner(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.options["eps"])

    def forward(self, x):
        out = self.inner(x) * self.weight
        return out if GAIN == 1 and not hasattr(self, "negates") else -out


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
        self.act, self.drop = nn.SiLU(), nn.Dropout(1.0)

    def forward(self, x):
        return self.down(self.drop(self.act(self.gate(x)) * self.up(x)))


def stock():
    torch.manual_seed(0)
    return nn.Sequential(Norm(), nn.LayerNorm(8, bias=False), MLP(), nn.RMSNorm(8, elementwise_affine=False)).eval()


# Each with the module that no longer comes down to an op.
CHANGES = {
    "a helper of the class": (lambda m, patch: patch.setattr(Norm, "inner", lambda self, x: x.abs()), "0"),
    "a helper of the instance": (lambda m, patch: setattr(m[0], "inner", torch.tanh), "0"),
    "a global": (lambda m, patch: patch.setattr(sys.modules[__name__], "GAIN", 2), "0"),
    "a new attribute": (lambda m, patch: setattr(m[0], "negates", True), "0"),
    "an entry of a dict": (lambda m, patch: m[0].options.update(eps=3.0), None),
    "a new bias": (lambda m, patch: setattr(m[1], "bias", nn.Parameter(torch.arange(8.0))), None),
    "a new weight": (lambda m, patch: setattr(m[3], "weight", nn.Parameter(torch.arange(8.0))), None),
    "the normalized shape": (lambda m, patch: setattr(m[3], "normalized_shape", (3, 8)), "3"),
    "another activation": (lambda m, patch: setattr(m[2], "act", nn.GELU()), None),
    "a hook on the activation": (lambda m, patch: m[2].act.register_forward_hook(lambda _, x, out: out + 1), None),
    "a dropout that trains alone": (lambda m, patch: m[2].drop.train(), None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_compiled_call_takes_effect_and_is_reported(name, monkeypatch):
    change, stale = CHANGES[name]
    model, other = kc.kernelize(stock()), stock()
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with kc.trace() as trace:
        before = compiled(X)
    assert {each.op for each in trace.records} == {"rms_norm", "layer_norm", "linear", "gated_activation"}
    assert_close(compiled(X), other(X))

    for each in (model, other):
        change(each, monkeypatch)
    assert not torch.allclose(other(X), before, atol=1e-4)
    assert_close(compiled(X), other(X))
    for each in (model, copy.deepcopy(model)):
        assert [entry.name for entry in kc.report(each).left if "has changed" in entry.detail] == [stale] * bool(stale)


def with_a_wide_epsilon(model, x):
    model[0].options["eps"] = model[1].eps = 3.0
    return model(x)


def with_another_activation(model, x):
    model[2].act = model[2].drop
    return model(x)


@pytest.mark.parametrize("step", [with_a_wide_epsilon, with_another_activation, lambda model, x: model.train()(x)])
def test_a_change_that_compiled_code_makes_itself_takes_effect(step):
    torch.compiler.reset()
    assert_close(torch.compile(step, backend="eager", fullgraph=True)(kc.kernelize(stock()), X), step(stock(), X))


@pytest.mark.parametrize(
    "question",
    [
        lambda x: torch.is_grad_enabled(),
        lambda x: x.requires_grad,
        lambda x: not torch.is_autocast_enabled("cpu"),
        lambda x: x.ndim != 2 or x.dtype != torch.float32,
    ],
)
def test_code_that_asks_about_the_call_is_compiled_as_written(question):
    class Asking(Norm):
        def forward(self, x):
            return super().forward(x) if question(x) else -x

    torch.compiler.reset()
    compiled = torch.compile(kc.kernelize(nn.Sequential(Asking())), backend="eager", fullgraph=True)
    with torch.autocast("cpu"):
        assert_close(compiled(X[0]), -X[0])


def test_neither_many_settings_nor_many_layers_reach_the_limit_of_compilations():
    torch.compiler.reset()
    model = kc.kernelize(nn.Sequential(*(stock() for _ in range(10))))
    for layer in model:
        layer.compile(backend="eager", fullgraph=True)
    assert_close(model(X), nn.Sequential(*[stock()] * 10)(X), rtol=1e-3, atol=1e-3)

    norm, other = kc.kernelize(stock()[0]), stock()[0]
    norm.compile(backend="eager", fullgraph=True)
    for eps in range(1, 12):
        norm.options["eps"] = other.options["eps"] = eps / 10
        assert_close(norm(X), other(X))


def test_a_report_neither_holds_nor_runs_a_part():
    model = kc.kernelize(stock())
    kc.report(model)
    old = weakref.ref(model[2].up)
    model[2].up = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16))
    nn.utils.parametrizations.spectral_norm(model[2].gate.train())
    model[2].down.weight = None
    before = copy.deepcopy(model.state_dict())
    assert {"2.gate", "2.down"} <= {each.name for each in kc.report(model).left}
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    gc.collect()
    assert old() is None
