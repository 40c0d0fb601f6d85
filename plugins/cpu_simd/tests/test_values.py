import os
from math import inf, nan
from pathlib import Path

import pytest
import torch

import kernel_core as kc
from kernel_core.testing import assert_matches


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_read_and_rounded_as_torch_does(native, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    add = native("add_rms_norm")
    assert_same(add(torch.zeros(len(every)), every)[1], every.float())
    ties = (every.double()[1:] / 2 + every.double()[:-1] / 2).float()
    full_nan = torch.tensor([-1, 2**31 - 1], dtype=torch.int32).view(torch.float32)
    edges = torch.tensor([65519.9, 65520, 1e5, 3.4e38])
    wide = torch.cat([ties, ties.nextafter(torch.tensor(inf)), ties.nextafter(torch.tensor(-inf)), full_nan, edges])
    wide = torch.cat([full_nan, edges, wide])  # whole vectors and tails are rounded by different code
    assert_same(add(torch.zeros(len(wide), dtype=dtype), wide)[1], wide.to(dtype))


@pytest.mark.parametrize(("scale", "eps"), [(1e30, 1e-6), (1e-30, 0.0), (1e-41, 0.0), (0.0, 0.0)])
def test_norm_of_values_whose_squares_leave_float32(native, scale, eps):
    x = torch.linspace(-2, 3, 77)[None] * scale
    for op in ("rms_norm", "layer_norm"):
        assert_matches(op, native(op)(x, eps=eps), x, eps=eps)


@pytest.mark.parametrize("mean", [0.9, 30, 1e4, 3e6])
def test_layer_norm_loses_nothing_to_a_large_mean(native, mean):
    """Stricter than the contract, which lets the error grow with the mean."""
    x = torch.randn(3, 5001, generator=torch.Generator().manual_seed(0)) + mean
    expected = torch.layer_norm(x.double(), [5001]).float()
    torch.testing.assert_close(native("layer_norm")(x), expected, rtol=1e-6, atol=1e-6)
    assert not native("layer_norm")(torch.full((2, 5001), mean + 0.1), eps=1e-12).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((5, 300_001), 1), ((5, 20_000), 1), ((9001, 45), 0), ((140_001, 5), 0), ((2, 67, 5), 1), ((3, 1100), 0)],
    ids=str,
)
def test_softmax_keeps_special_values_to_their_own_rows(native, shape, dim, dtype):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    rows = x.movedim(dim, -1)
    rows[..., 0, :] = -inf
    rows[..., 1, -1] = nan
    rows[..., 2, 1] = inf
    rows[..., 3, : shape[dim] * 2 // 3] = -inf
    for part in (x, x[3:]) if dim == x.ndim - 1 else (x,):  # threads share the segments of few rows
        result = native("softmax")(part, dim)
        assert_matches("softmax", result, part, dim)
        assert not result[(part == -inf) & ~result.isnan()].any()


def test_cross_entropy_of_infinite_logits_is_torchs(native):
    logits = torch.tensor([[-inf, 0, 1], [-inf, -inf, -inf], [0, inf, 1], [inf, 0, 1], [-3e38, -3e38, -inf]])
    target = torch.zeros(5, dtype=torch.int64)
    expected = torch.nn.functional.cross_entropy(logits, target, reduction="none")
    torch.testing.assert_close(native("cross_entropy")(logits, target, reduction="none"), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [128, 1030])
def test_outputs_streamed_past_the_caches_have_the_same_values(native, dtype, width):
    sizes = [int(path.read_text()[:-2]) << 10 for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")]
    if not 0 < max(sizes, default=0) <= 64 << 20:
        pytest.skip("the last cache is unknown, or too large to outgrow quickly")
    x, row = torch.randn(16, width).to(dtype), torch.randn(width).to(dtype)
    many, table = x.repeat(max(sizes) // x.nbytes, 1, 1), row[: width // 2]
    for op, arguments in {
        "rms_norm": lambda x: (x, row),
        "add_rms_norm": lambda x: (x, x, row),
        "layer_norm": lambda x: (x, row, row),
        "softmax": lambda x: (x,),
        "gated_activation": lambda x: (x, x),
        "rope": lambda x: (x, table, table),
    }.items():
        large, small = native(op)(*arguments(many)), native(op)(*arguments(x))
        for got, wanted in zip(large, small, strict=True) if isinstance(large, tuple) else [(large, small)]:
            assert torch.equal(got, wanted.expand_as(got)), op


def test_norm_of_a_very_long_row_does_not_drift(native):
    x = torch.full((1, 5_000_000), 1.1)
    assert (native("rms_norm")(x, eps=0.0) - 1).abs().max() < 1e-6


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations_over_their_whole_range(native, activation):
    gate = torch.cat([torch.linspace(-110, 110, 100_001), torch.tensor([-inf, inf, nan, 1e30, -1e30, 1e-30])])
    up = torch.full_like(gate, 100.0)
    assert_matches("gated_activation", native("gated_activation")(gate, up, activation), gate, up, activation)


@pytest.mark.parametrize("depth", [1, 64, 1001, 200_003])
@pytest.mark.parametrize("transposed", [False, True])
def test_int8_extremes_are_exact(native, depth, transposed):
    a = torch.tensor([-128, 127, -127, 1, 0], dtype=torch.int8)[:, None].repeat(1, depth)
    b = a.T if transposed else a.T.contiguous()
    assert_same(native("quantized_matmul")(a, b), (a.long() @ b.long()).float())


def test_an_infinite_scale_gives_the_definitions_nans(native):
    a, b = torch.tensor([[1, 2], [3, -1]], dtype=torch.int8), torch.ones(2, 1, dtype=torch.int8)
    assert_same(native("quantized_matmul")(a, b, a_scale=torch.tensor(inf)), torch.tensor([[inf], [nan]]))


def test_a_rank_above_torchs_usual_limit(native):
    x = torch.randn(6, 5)
    deep = x.view(2, *[1] * 300, 3, 5)
    assert torch.equal(native("rms_norm")(deep).view(6, 5), native("rms_norm")(x))


def needs_gigabytes(count):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return pytest.mark.skipif(memory < count * 2**30, reason=f"needs {count} GB of memory")


@needs_gigabytes(6)
def test_inputs_that_span_more_than_2_to_the_31_elements(native):
    storage = torch.empty(2**31 + 64, dtype=torch.bfloat16)  # only two pages are ever touched
    x = storage.as_strided((2, 40), (2**31, 1)).copy_(torch.randn(2, 40))
    for view in (x, x.T):
        table = torch.rand(view.shape[-1] // 2)
        assert_matches("rms_norm", native("rms_norm")(view), view.contiguous())
        assert_matches("layer_norm", native("layer_norm")(view), view.contiguous())
        assert_matches("softmax", native("softmax")(view, 0), view.contiguous(), 0)
        assert_matches("add_rms_norm", native("add_rms_norm")(view, view), view.contiguous(), view.contiguous())
        assert_matches("gated_activation", native("gated_activation")(view, view), view.clone(), view.clone())
        assert_matches("rope", native("rope")(view, table, table), view.contiguous(), table, table)


@needs_gigabytes(6)
def test_int8_inputs_that_span_more_than_2_to_the_31_elements(native):
    a = torch.empty(2**31 + 64, dtype=torch.int8).as_strided((2, 40), (2**31, 1)).random_(-128, 128)
    for left, right in ((a, a.T), (a.T, a)):
        assert_same(native("quantized_matmul")(left, right), (left.long() @ right.long()).float())


@needs_gigabytes(7)
@pytest.mark.slow
def test_an_output_of_more_than_2_to_the_31_elements():
    rows = torch.randn(2, 1, 4096).bfloat16()
    out = kc.ops.rms_norm(rows.expand(2, 2**18 + 1, 4096), backend="cpu_simd")
    assert out.numel() > 2**31
    assert_matches("rms_norm", out[:, -1:].contiguous(), rows)
