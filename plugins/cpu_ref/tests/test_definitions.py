"""Each definition against a float64 formula written another way, and against torch's own op where there is one."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from kernel_core_cpu_ref import _attention
from torch.testing import assert_close

import kernel_core as kc
from kernel_core import testing


def rms_norm(x, weight=None, eps=1e-6, *, offset=0.0):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (1 if weight is None else weight + offset)


def add_rms_norm(x, residual, **others):
    return rms_norm(x + residual, **others), x + residual


def layer_norm(x, weight=None, bias=None, eps=1e-5):
    return rms_norm(x - x.mean(-1, keepdim=True), weight, eps) + (0 if bias is None else bias)


def softmax(x, dim=-1):
    if x.numel() == 0:
        return x * 0
    powers = (x - x.detach().amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def gated_activation(gate, up, activation="silu"):
    if activation == "silu":
        return gate * gate.sigmoid() * up
    if activation == "gelu":
        return gate * torch.special.ndtr(gate) * up
    return gate * (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2 * up


def rope(x, cos, sin, *, interleaved=False):
    pairs = torch.arange(cos.shape[-1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(cos, sin)
    out = x.clone()
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out


def attention(q, k, v, mask=None, *, causal=False, scale=None, window=None, softcap=None):
    """One head at a time, by positions. A masked value is left out of the sum, not multiplied by zero."""
    (batch, heads, queries, dim), keys = q.shape, k.shape[2]
    ahead = torch.arange(keys) - (torch.arange(queries)[:, None] + keys - queries)
    band = (ahead <= (0 if causal else math.inf)) & (ahead > -(window or math.inf))
    mask = torch.tensor(True) if mask is None else mask
    added = torch.zeros(mask.shape).masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else mask
    added = added.expand(batch, heads, queries, keys)
    out = q.new_zeros(batch, heads, queries, v.shape[-1])
    for b in range(batch):
        for h in range(heads):
            visible = band & (added[b, h] != -math.inf)
            rows, used, group = visible.any(1), visible.any(0), h * k.shape[1] // heads
            scores = q[b, h, rows] @ k[b, group, used].T * (max(dim, 1) ** -0.5 if scale is None else scale)
            scores = scores if softcap is None else (scores / softcap).tanh() * softcap
            scores = (scores + added[b, h, rows][:, used]).masked_fill(~visible[rows][:, used], -math.inf)
            out[b, h, rows] = softmax(scores) @ v[b, group, used]
    return out


def linear(x, weight, bias=None):
    return torch.einsum("...i,oi->...o", x, weight) + (0 if bias is None else bias)


def cross_entropy(logits, target, *, ignore_index=-100, reduction="mean"):
    target = target.long()
    kept = target != ignore_index
    losses = logits.new_zeros(len(target))
    losses[kept] = logits[kept].logsumexp(1) - logits[kept, target[kept]]
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / kept.sum()}[reduction]


def quantized_matmul(a, b, *, a_scale=1, a_zero=0, b_scale=1, b_zero=0):
    return torch.einsum("mk,kn->mn", (a.double() - a_zero) * a_scale, (b.double() - b_zero) * b_scale).float()


def quantized_linear(x, weight, bias=None, *, quantize_input=False):
    return linear(x, weight.dequantize(torch.float64), bias)


FORMULAS = {
    formula.__name__: formula
    for formula in [
        *(rms_norm, add_rms_norm, layer_norm, softmax, gated_activation, rope, cross_entropy),
        *(attention, linear, quantized_matmul, quantized_linear),
    ]
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def reference(op, *args, **kwargs):
    return getattr(kc.ops, op)(*args, **kwargs, backend="cpu_ref")


def floating(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def widened(kwargs):
    return {name: value.double() if floating(value) else value for name, value in kwargs.items() if value is not None}


def outputs(result):
    return result if isinstance(result, tuple) else (result,)


def named(name):
    return lambda message: f"{name}: {message}"


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("op", FORMULAS)
def test_float64_results_equal_the_formula(op):
    for name, kwargs in testing.samples(op, torch.float64):
        kwargs = widened(kwargs)
        assert_close(reference(op, **kwargs), FORMULAS[op](**kwargs), equal_nan=True, msg=named(name))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", FORMULAS)
def test_lower_precisions_are_within_tolerance_and_new_and_contiguous(op, dtype):
    for name, kwargs in testing.samples(op, dtype):
        inputs = [value for value in kwargs.values() if isinstance(value, torch.Tensor)]
        versions = [value._version for value in inputs]
        result = reference(op, **kwargs)
        try:
            testing.assert_matches(op, result, **kwargs)
        except AssertionError as error:
            error.add_note(f"sample: {name}")
            raise
        assert [value._version for value in inputs] == versions, name
        for out in outputs(result):
            assert out.is_contiguous(), name
            assert not out.numel() or all(out.untyped_storage() is not t.untyped_storage() for t in inputs), name


@pytest.mark.parametrize("op", FORMULAS)
def test_gradients_equal_the_formulas(op):
    checked = 0
    for name, kwargs in testing.samples(op, torch.float64):
        kwargs = {
            key: value.detach().requires_grad_() if floating(value) else value for key, value in widened(kwargs).items()
        }
        leaves = [value for value in kwargs.values() if floating(value)]
        if not leaves or not all(0 < leaf.numel() < 100_000 and leaf.isfinite().all() for leaf in leaves):
            continue
        expected = outputs(FORMULAS[op](**kwargs))
        if not all(out.isfinite().all() for out in expected):
            continue
        incoming = [torch.randn_like(out) for out in expected]
        actual = torch.autograd.grad(outputs(reference(op, **kwargs)), leaves, incoming)
        assert_close(actual, torch.autograd.grad(expected, leaves, incoming), msg=named(name))
        checked += 1
    assert checked


@pytest.mark.parametrize("op", FORMULAS)
def test_parameters_and_defaults_are_the_ops(op):
    import kernel_core_cpu_ref

    def parameters(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    declared = [p for p in parameters(getattr(kc.ops, op)) if p[0] not in ("backend", "device_type")]
    assert parameters(kernel_core_cpu_ref._DEFINITIONS[op]) == declared


MASKS = {
    "none": lambda queries, keys: None,
    "0-d": lambda queries, keys: torch.tensor(True),
    "keys": lambda queries, keys: torch.rand(keys) > 0.3,
    "queries": lambda queries, keys: torch.rand(queries, 1) > 0.3,
    "padding": lambda queries, keys: torch.rand(2, 1, 1, keys) > 0.5,
    "per head": lambda queries, keys: torch.rand(4, queries, keys) > 0.6,
    "additive": lambda queries, keys: randn(queries, keys).masked_fill(torch.rand(queries, keys) > 0.5, -math.inf),
}


@pytest.mark.parametrize("block", [2**23, 40], ids=["whole", "in blocks"])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_combines_its_options(mask, block, monkeypatch):
    monkeypatch.setattr(_attention, "_BLOCK_ELEMENTS", block)
    options = [{}, dict(window=3), dict(softcap=1.5, window=2), dict(scale=0.0), dict(scale=-0.3), dict(scale=0.7)]
    for queries, keys in [(1, 5), (2, 5), (5, 2), (7, 7), (18, 18), (0, 3), (3, 0)]:
        for causal in (False, True):
            for option in options:
                tensors = randn(2, 4, queries, 8), randn(2, 2, keys, 8), randn(2, 2, keys, 8)
                kwargs = dict(mask=MASKS[mask](queries, keys), causal=causal, **option)
                expected = attention(*tensors, **kwargs)
                assert_close(reference("attention", *tensors, **kwargs), expected, msg=named((queries, keys, kwargs)))


@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_an_unwritten_cache_tail_and_a_fully_masked_row_leave_values_and_gradients_finite(poison, softcap):
    q, k, v = randn(1, 4, 3, 8), randn(1, 2, 20, 8), randn(1, 2, 20, 8)
    mask = (torch.arange(20) < 6) & torch.tensor([[True], [False], [True]])
    expected = attention(q, k[:, :, :6], v[:, :, :6], mask[:, :6], softcap=softcap)
    k[:, :, 6:] = v[:, :, 6:] = poison
    out = reference("attention", *(t.requires_grad_() for t in (q, k, v)), mask, softcap=softcap)
    assert_close(out, expected)
    assert not out[:, :, 1].any()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), (q, k, v)))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [1, 3, 15, 16, 17, 515])
def test_a_nan_query_gives_a_nan_row_and_no_other(length, causal):
    for row in (0, length - 1):
        q, k, v = torch.randn(3, 1, 1, length, 8)
        q[0, 0, row, 0] = math.nan
        out = reference("attention", q, k, v, causal=causal)
        assert torch.equal(out.isnan(), q.isnan().any(-1, keepdim=True).expand_as(out))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_pass_huge_values(activation):
    gate = torch.tensor([math.inf, 3e38, 1e20] * 16)
    assert_close(reference("gated_activation", gate, torch.ones(48), activation), gate)


def test_int8_sums_are_exact_at_long_k():
    a, b = (torch.randint(100, 128, shape, dtype=torch.int8) for shape in [(3, 200_000), (200_000, 2)])
    assert torch.equal(reference("quantized_matmul", a, b), (a.long() @ b.long()).float())


def test_the_norm_sees_the_rounded_sum():
    x, residual = torch.randn(4, 64, dtype=torch.bfloat16), torch.randn(4, 64)
    normed, s = reference("add_rms_norm", x, residual)
    assert torch.equal(s, (x.float() + residual).bfloat16())
    assert torch.equal(normed, rms_norm(s.double()).bfloat16())


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32])
def test_narrow_targets_give_torchs_loss(dtype):
    logits, target = torch.randn(3, 200), torch.tensor([0, 100, 127])
    assert_close(reference("cross_entropy", logits, target.to(dtype)), F.cross_entropy(logits, target))


def test_results_equal_torchs_own_ops():
    x, weight, bias, matrix = torch.randn(2, 4, 32, 16), torch.randn(16), torch.randn(16), torch.randn(16, 16)
    kv = torch.randn(2, 2, 32, 16)
    sdpa = F.scaled_dot_product_attention(x, kv, kv, is_causal=True, enable_gqa=True)
    assert_close(reference("attention", x, kv, kv, causal=True), sdpa)
    assert_close(reference("attention", x, kv, kv, torch.ones(32, 32).tril().bool()), sdpa)
    assert_close(reference("rms_norm", x, weight, offset=1.0), F.rms_norm(x, [16], weight + 1, 1e-6))
    assert_close(reference("layer_norm", x, weight, bias), F.layer_norm(x, [16], weight, bias))
    assert_close(reference("softmax", x, 1), x.softmax(1))
    assert_close(reference("gated_activation", x, x + 1, "gelu"), F.gelu(x) * (x + 1))
    assert_close(reference("linear", x, matrix, bias), F.linear(x, matrix, bias))


def test_softmax_over_a_large_vocabulary_keeps_its_small_terms():
    x = 3 * torch.randn(2, 256_000, generator=torch.Generator().manual_seed(0))
    testing.assert_matches("softmax", kc.ops.softmax(x, backend="cpu_ref"), x)
