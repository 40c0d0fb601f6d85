"""The routes through torch's own kernels, on their CPU versions. No Triton takes part."""

import pytest
import torch
import torch.nn.functional as F
from gpu_check import cards
from kernel_core_triton import _blas, _failures, _fused_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

import kernel_core as kc
from kernel_core.testing import assert_matches, samples

HALVES = [torch.bfloat16, torch.float16]
SETTINGS = torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def _card(monkeypatch):
    monkeypatch.setattr(_failures, "_told", set())
    monkeypatch.delenv(_failures.VARIABLE, raising=False)
    torch.manual_seed(0)
    _blas._routes.clear()
    cards.register_on_the_cpu("sm_90")
    with kc.use(only=["sm_90", "cpu_ref"]):
        yield
    kc.unregister("sm_90")
    _blas._routes.clear()


@pytest.fixture
def cublas(monkeypatch):
    """Like cuBLAS, it adds the quarters of a long sum in 16 bits for a few rows, if allowed. Gives what was called."""
    calls, exact = [], F.linear

    def linear(x, weight, bias=None):
        calls.append("linear")
        allowed = x.dtype in HALVES and getattr(SETTINGS, _blas._SETTINGS[x.dtype])
        if not allowed or x[..., 0].numel() > 8:
            return exact(x, weight, bias)
        parts = [exact(*pair) for pair in zip(x.chunk(4, -1), weight.chunk(4, -1), strict=True)]
        return (torch.stack(parts).float().sum(0) + (0 if bias is None else bias.float())).to(x.dtype)

    monkeypatch.setattr(_blas.F, "linear", linear)
    monkeypatch.setattr(_blas, "_wide_product", lambda x, weight: calls.append("wide") or x.float() @ weight.float().T)
    return calls


def layer(rows, dtype):
    return torch.randn(rows, 512).to(dtype), torch.randn(96, 512).to(dtype), torch.randn(96).to(dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_linear_keeps_its_tolerance_where_the_library_would_round_parts_of_a_sum(cublas, dtype):
    few, many = layer(2, dtype), layer(9, dtype)
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_matches("linear", F.linear(*few), *few)
    for call, route in ((few, "wide"), (many, "linear")):
        kc.ops.linear(*call)
        cublas.clear()
        result = kc.ops.linear(*call)
        assert cublas == [route]
        assert_matches("linear", result, *call)
    assert SETTINGS.allow_bf16_reduced_precision_reduction
    assert SETTINGS.allow_fp16_reduced_precision_reduction


@pytest.mark.parametrize("first", [0.0, torch.nan])
def test_a_first_weight_that_shows_nothing_does_not_vouch_for_later_ones(cublas, first):
    x, weight, _ = layer(2, torch.bfloat16)
    kc.ops.linear(x, torch.full_like(weight, first))
    assert_matches("linear", kc.ops.linear(x, weight), x, weight)


def test_a_stricter_setting_gets_torchs_own_product_and_may_be_undone(cublas):
    call = layer(2, torch.bfloat16)
    SETTINGS.allow_bf16_reduced_precision_reduction = False
    try:
        kc.ops.linear(*call)
    finally:
        SETTINGS.allow_bf16_reduced_precision_reduction = True
    assert cublas == ["linear"]
    assert_matches("linear", kc.ops.linear(*call), *call)


def test_a_card_without_a_float32_result_multiplies_in_float32(cublas, monkeypatch):
    monkeypatch.setattr(_blas, "_wide_product", lambda x, weight: torch.mm(x, weight.T, out_dtype=torch.float32))
    call = layer(2, torch.bfloat16)
    assert_matches("linear", kc.ops.linear(*call), *call)


def test_torch_takes_the_wide_product_as_it_is_called():
    x, weight, bias = (each.to("meta") for each in layer(2, torch.bfloat16))
    assert _blas._wide_product(x, weight).dtype == torch.float32
    assert _blas._rounded_once(x[None], weight, bias).shape == (1, 2, 96)


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (0, 1, 2)])
def test_the_wide_product_has_gradients(cublas, trained):
    call = layer(2, torch.bfloat16)
    leaves, grad = [call[index].requires_grad_() for index in trained], torch.randn(2, 96).bfloat16()
    found = torch.autograd.grad(kc.ops.linear(*call), leaves, grad)
    assert cublas[-1] == "wide"
    expected = torch.autograd.grad(call[0].double() @ call[1].double().T + call[2], leaves, grad)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_training_attention_runs_torchs_fused_kernel_whatever_the_mask(dtype, monkeypatch):
    fused, dtypes = F.scaled_dot_product_attention, []
    monkeypatch.setenv(_failures.VARIABLE, "0")
    for name, given in samples("attention", dtype):
        if given.get("softcap") or given.get("scale", 1) < 0 or name.startswith(("zero", "NaN in")):
            continue
        leaves = [given[each].requires_grad_() for each in "qkv"]
        # Only the CPU's fused kernel may serve, which has one head size.
        backend = SDPBackend.FLASH_ATTENTION if leaves[0].shape[3] == leaves[2].shape[3] else SDPBackend.MATH
        with monkeypatch.context() as patch, sdpa_kernel(backend), kc.use(strict=True), kc.trace() as trace:
            patch.setattr(
                F, "scaled_dot_product_attention", lambda q, *a, **k: dtypes.append(q.dtype) or fused(q, *a, **k)
            )
            result = kc.ops.attention(**given)
        assert trace.records[0].name == "sdpa", name
        assert dtypes.pop() == dtype or name == "mask of another dtype"
        assert_matches("attention", result, **given)
        wide = {each: given[each].detach().double().requires_grad_() for each in "qkv"}
        grad = torch.randn_like(result)
        expected = torch.autograd.grad(kc.ops.attention(**given | wide, backend="cpu_ref"), list(wide.values()), grad)
        for found, true in zip(torch.autograd.grad(result, leaves, grad), expected, strict=True):
            allowed = (3.2e-2 if dtype == torch.bfloat16 else 2e-5) * max(float(true.abs().max()), 1.0)
            torch.testing.assert_close(found.double(), true, rtol=0, atol=allowed, msg=name)


def test_a_learnt_bias_gets_its_gradient():
    q, bias = torch.randn(2, 2, 5, 8), torch.randn(1, 2, 5, 5, requires_grad=True)
    found, expected = (
        torch.autograd.grad(kc.ops.attention(q, q, q, bias.expand(2, -1, -1, -1), causal=True, backend=name), bias, q)
        for name in ("sm_90/sdpa", "cpu_ref")
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("fault", "trained"), [(lambda out: out * 1.1, False), (lambda out: 2 * out - out.detach(), True)]
)
def test_torchs_attention_is_checked_on_first_use_too(fault, trained, monkeypatch):
    monkeypatch.setattr(_fused_attention, "_own", lambda out: fault(out).contiguous())
    q = torch.randn(1, 2, 20, 8, requires_grad=trained)
    with kc.use(disable=["sm_90/decode", "sm_90/tiled"]), pytest.warns(kc.PluginWarning, match="'sdpa' .* disagreed"):
        assert_matches("attention", kc.ops.attention(q, q, q, causal=True), q, q, q, causal=True)


def test_a_growing_cache_is_checked_once(monkeypatch):
    keys, decoding = [], _fused_attention._decoding
    monkeypatch.setattr(
        _fused_attention, "_decoding", lambda q, k, *rest: keys.append(k.shape[2]) or decoding(q, k, *rest)
    )
    for length in range(2, 20):
        kc.ops.attention(torch.ones(1, 4, 1, 16), *torch.ones(2, 1, 2, length, 16))
    assert keys == [770, *range(2, 20)]


def test_torch_takes_the_flash_operator_as_it_is_called():
    q, k = (torch.empty(1, 2, length, 64, dtype=torch.bfloat16, device="meta") for length in (4, 100))
    assert _fused_attention._flash(q, k, k, 0.125).shape == q.shape


@pytest.mark.parametrize("keys", [1, 2, 40])
def test_gradients_that_cancel_raise_no_alarm_on_torchs_fused_kernel(keys):
    q, k = (torch.randn(1, 2, length, 128, requires_grad=True) for length in (1, keys))
    with kc.use(strict=True):
        kc.ops.attention(q, k, k)
        kc.ops.attention(q, k, k, torch.zeros(1, 2, 1, 1, requires_grad=True))


def test_one_wrong_kernel_of_torchs_leaves_its_others_in_use(monkeypatch):
    monkeypatch.setattr(_fused_attention, "_plain", lambda q, k, v, *rest: q + k + v)
    q = torch.randn(1, 2, 20, 8, requires_grad=True)
    with pytest.warns(kc.PluginWarning, match="disagreed"):
        kc.ops.attention(q, q, q)
    with kc.use(strict=True):
        kc.ops.attention(q, q, q, window=3)


def test_training_with_a_long_window_is_checked_on_a_short_call(monkeypatch):
    lengths, masked = [], _fused_attention._masked
    noting = lambda q, *rest: lengths.append(q.shape[2]) or (q if q.shape[2] > 200 else masked(q, *rest))  # noqa: E731
    monkeypatch.setattr(_fused_attention, "_masked", noting)
    q = torch.ones(1, 1, 8192, 8, requires_grad=True)
    kc.ops.attention(q, q, q, causal=True, window=4096)
    assert lengths == [192, 8192]
