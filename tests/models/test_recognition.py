import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import kernel_core as kc


class Scaling(nn.Module):
    """A class whose name says nothing, with the usual initial weight of ones."""

    def __init__(self, formula):
        super().__init__()
        self.gain, self.formula = nn.Parameter(torch.ones(16)), formula

    def forward(self, x):
        return self.formula(x, self.gain)


class Gated(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.a, self.b, self.c, self.formula = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16), formula

    def forward(self, x):
        return self.formula(self, x)


def rms(x, eps=1e-6, dim=-1):
    return x * torch.rsqrt(x.square().mean(dim, keepdim=True) + eps)


def outcome(module):
    """What runs in the module's place, or None; either way its output must not change."""
    x = torch.randn(2, 16, 16)
    kc.kernelize(module.eval())
    for parameter in module.parameters():
        parameter.normal_(0, 0.3)
    out, report = module(x), kc.report(module)
    assert_close(out, kc.restore(module)(x), rtol=1e-5, atol=1e-5)
    replaced = [entry.detail for entry in report.replaced if entry.name == ""]
    assert replaced or [entry.detail for entry in report.left if entry.name == ""]
    return replaced[0] if replaced else None


NORMS = {
    "plain": (lambda x, w: rms(x) * w, "rms_norm"),
    "its own epsilon": (lambda x, w: rms(x, 0.03) * w, "rms_norm"),
    "one plus the weight": (lambda x, w: rms(x) * (1 + w), "rms_norm, times 1 + weight"),
    "centred": (lambda x, w: rms(x - x.mean(-1, keepdim=True)) * w, "layer_norm"),
    "epsilon outside the root": (lambda x, w: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6) * w, None),
    "unbiased variance": (
        lambda x, w: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-6).sqrt() * w,
        None,
    ),
    "weight squared": (lambda x, w: rms(x) * w * w, None),
    "weight first": (lambda x, w: rms(x * w), None),
    "another dimension": (lambda x, w: rms(x, dim=1) * w, None),
    "clamped input": (lambda x, w: rms(x.clamp(-500, 500)) * w, None),
    "detached statistics": (lambda x, w: x * (x.detach().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w, None),
    "always float32": (lambda x, w: rms(x.float()) * w, None),
    "no norm at all": (lambda x, w: x * w, None),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_known_by_what_it_computes(name):
    formula, expected = NORMS[name]
    assert outcome(Scaling(formula)) == expected


MLPS = {
    "silu": (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), "silu"),
    "other roles": (lambda m, x: m.a(F.gelu(m.c(x)) * m.b(x)), "gelu"),
    "tanh gelu": (lambda m, x: m.c(F.gelu(m.a(x), approximate="tanh") * m.b(x)), "gelu_tanh"),
    "quick gelu": (lambda m, x: m.c(m.a(x) * torch.sigmoid(1.702 * m.a(x)) * m.b(x)), None),
    "a clamp": (lambda m, x: m.c(F.silu(m.a(x).clamp(max=50)) * m.b(x)), None),
    "a residual": (lambda m, x: x + m.c(F.silu(m.a(x)) * m.b(x)), None),
    "a detached gate": (lambda m, x: m.c(F.silu(m.a(x)).detach() * m.b(x)), None),
}


@pytest.mark.parametrize("name", MLPS)
def test_a_gated_mlp_is_known_by_what_it_computes(name):
    formula, activation = MLPS[name]
    assert outcome(Gated(formula)) == (activation and f"gated_activation, {activation}")


def test_dropout_inside_an_mlp_still_drops_in_training(traced):
    module = kc.kernelize(Gated(lambda m, x: F.dropout(m.c(F.silu(m.a(x)) * m.b(x)), 0.5, m.training)))
    assert (module(torch.randn(4, 16)) == 0).any()
    with kc.use(only="cpu_ref"):
        assert "gated_activation" in traced(module.eval(), torch.randn(4, 16))[1]


class Clipped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(max=100)


class Transposed(nn.Linear):
    def forward(self, x):
        return x @ self.weight + self.bias


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.LayerNorm(16), "layer_norm"),
        (lambda: nn.LayerNorm(16, elementwise_affine=False), "layer_norm"),
        (lambda: nn.RMSNorm(16), "rms_norm"),
        (lambda: nn.LayerNorm((16, 16)), None),
        (lambda: nn.GroupNorm(1, 16), None),
        (lambda: nn.BatchNorm1d(16), None),
        (lambda: nn.PReLU(16), None),
        (lambda: nn.Linear(16, 3), "linear"),
        (lambda: Transposed(16, 16), "linear"),
        (lambda: Clipped(16, 16), None),
        (lambda: nn.MultiheadAttention(16, 2).out_proj, "linear"),
    ],
)
def test_torchs_own_layers_and_their_subclasses(make, expected):
    assert outcome(make()) == expected


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x, keys=None):
        q, k, v = (each.unflatten(-1, (2, 8)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        out = torch.nn.functional.scaled_dot_product_attention(
            q[:, :, :3], k[:, :, :keys], v[:, :, :keys], is_causal=True
        )
        return out.transpose(1, 2).reshape(len(x), -1, 16)


@pytest.mark.parametrize(("keys", "calls"), [(3, 1), (7, 1), (2, None)])
def test_a_plain_modules_call_of_torchs_attention_keeps_torchs_causal_alignment(keys, calls, traced):
    module, x = SelfAttention(), torch.randn(2, 7, 16)
    expected = module(x, keys)
    out, ran = traced(kc.kernelize(module), x, keys)
    assert_close(out, expected)
    assert ran.get("attention") == calls


def test_inputs_that_ops_refuse_go_to_the_modules_own_code():
    linear = nn.Linear(16, 3)
    sparse = torch.eye(16).to_sparse()
    expected = linear(sparse)
    kc.kernelize(linear)
    assert_close(linear(sparse), expected)
    assert_close(linear(input=torch.eye(16)), expected)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        linear(torch.ones(2, 5))


def test_lazy_and_patched_modules_are_left_with_the_reason():
    model = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].forward = torch.neg
    report = kc.report(kc.kernelize(model, quantize="int8"))
    assert [(entry.name, entry.detail) for entry in report.left] == [
        ("0", "its weight does not exist until its first call"),
        ("1", "something else has already replaced its forward"),
    ]
    assert model(torch.ones(9)).shape == (4,)


def test_the_registry_reaches_ops_that_the_models_own_code_calls(ran):
    module = kc.kernelize(Scaling(lambda x, w: kc.ops.softmax(x)), kernel_registry=kc.Kernel("softmax", lambda x: x))
    assert [name.partition("/")[0] for name in ran(module, torch.ones(16))] == ["scope"]


def test_the_report_folds_layers_into_one_row():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4)) for _ in range(3)), nn.Embedding(3, 4), nn.LayerNorm(4))
    report = kc.report(kc.kernelize(model, skip=nn.LayerNorm))
    assert str(report).splitlines() == [
        "replaced",
        "  3  *.*  Linear     linear",
        "left alone",
        "  1  3    Embedding  no op computes it",
        "  1  4    LayerNorm  skipped",
    ]
    first = json.loads(json.dumps(report.to_dict()))["replaced"][0]
    assert first == {"name": "0.0", "module": "Linear", "kind": "linear", "detail": "linear"}
