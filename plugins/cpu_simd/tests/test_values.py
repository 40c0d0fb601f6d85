import os
from math import inf, nan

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
    assert_same(add(torch.zeros(len(wide), dtype=dtype), wide)[1], wide.to(dtype))


@pytest.mark.parametrize(("scale", "eps"), [(1e30, 1e-6), (1e-30, 0.0), (1e-41, 0.0), (0.0, 0.0)])
def test_norm_of_values_whose_squares_leave_float32(native, scale, eps):
    x = torch.linspace(-2, 3, 77)[None] * scale
    assert_matches("rms_norm", native("rms_norm")(x, eps=eps), x, eps=eps)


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
        assert_matches("add_rms_norm", native("add_rms_norm")(view, view), view.contiguous(), view.contiguous())
        assert_matches("gated_activation", native("gated_activation")(view, view), view.clone(), view.clone())
        assert_matches("rope", native("rope")(view, table, table), view.contiguous(), table, table)


@needs_gigabytes(6)
def test_int8_inputs_that_span_more_than_2_to_the_31_elements(native):
    a = torch.empty(2**31 + 64, dtype=torch.int8).as_strided((2, 40), (2**31, 1)).random_(-128, 128)
    for left, right in ((a, a.T), (a.T, a)):
        assert_same(native("quantized_matmul")(left, right), (left.long() @ right.long()).float())


@needs_gigabytes(7)
def test_an_output_of_more_than_2_to_the_31_elements():
    rows = torch.randn(2, 1, 4096).bfloat16()
    out = kc.ops.rms_norm(rows.expand(2, 2**18 + 1, 4096), backend="cpu_simd")
    assert out.numel() > 2**31
    assert_matches("rms_norm", out[:, -1:].contiguous(), rows)
