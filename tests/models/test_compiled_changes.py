"""Under torch.compile an op stands for a module only while the module's code comes down to it."""

import copy
import sys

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
    "a hook on the activation": (lambda m, patch: m[2].act.register_forward_hook(lambda _, x, out: out + 1), "2"),
    "a dropout that trains alone": (lambda m, patch: m[2].drop.train(), "2"),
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
