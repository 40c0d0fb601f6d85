from functools import reduce

import pytest
import torch

import kernel_core as kc
from kernel_core.testing import assert_matches, samples

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("op", kc.ops.__all__)
def test_real_results_have_the_stated_shape_dtype_and_tolerance(op, dtype):
    for _, arguments in samples(op, dtype):
        assert_matches(op, kc.get_kernel(op, "cpu_ref")(**arguments), **arguments)


def normal(*shape, dtype, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def caught(op, kernel, dtype):
    """Whether the op's samples expose this kernel. It gives None for inputs that it does not take."""
    for _, arguments in samples(op, dtype):
        result = kernel(**arguments)
        try:
            if result is not None:
                assert_matches(op, result, **arguments)
        except AssertionError as error:
            return "values are wrong" in str(error)
    return False


@pytest.mark.parametrize("dtype", HALVES)
def test_a_sum_kept_in_half_precision_fails(dtype):
    x, weight = normal(2, 2048, dtype=dtype), normal(8, 2048, dtype=dtype, seed=1)
    quantized, q, k = kc.quantize(weight), x.view(1, 1, -1, 2)[:, :, :1], x.view(1, 1, -1, 2)

    def summed(terms):
        return reduce(torch.add, terms.to(dtype).unbind(-1))

    planted = {
        "rms_norm": (x * (summed(x * x)[:, None] / 2048).rsqrt(), x),
        "softmax": (x.exp() / summed(x.exp())[:, None], x),
        "linear": (summed(x[:, None] * weight), x, weight),
        "quantized_linear": (summed(x[:, None] * quantized.dequantize()), x, quantized),
        "attention": (summed((q @ k.mT / 2**0.5).softmax(-1) * (k + 3).mT)[:, :, None], q, k, k + 3),
    }
    for op, (result, *arguments) in planted.items():
        with pytest.raises(AssertionError, match="values are wrong"):
            assert_matches(op, result, *arguments)


def without_last(tensor, dim=-1):
    return tensor.narrow(dim, 0, max(tensor.shape[dim] - 1, 0))


def last_zeroed(tensor):
    return torch.cat([without_last(tensor), torch.zeros_like(tensor[..., -1:])], -1)


def short_norm(x, weight=None, eps=1e-6, offset=0.0):
    mean = without_last(x).double().square().sum(-1, keepdim=True) / x.shape[-1]
    return (x * (mean + eps).rsqrt() * (1 if weight is None else weight.double() + offset)).to(x.dtype).contiguous()


DROPPING = {
    "rms_norm": short_norm,
    "softmax": lambda x, dim=-1: last_zeroed(x.softmax(dim)),
    "linear": lambda x, **rest: kc.ops.linear(last_zeroed(x), **rest),
    "quantized_linear": lambda x, **rest: kc.ops.quantized_linear(last_zeroed(x), **rest),
    "quantized_matmul": lambda a, **rest: kc.ops.quantized_matmul(last_zeroed(a), **rest),
    "attention": lambda v, **rest: kc.ops.attention(v=last_zeroed(v.mT).mT, **rest),
    "cross_entropy": lambda logits, **rest: kc.ops.cross_entropy(last_zeroed(logits), **rest),
}


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("op", DROPPING)
def test_a_dropped_element_fails(op, dtype):
    assert caught(op, DROPPING[op], dtype)


def test_narrower_arithmetic_and_unasked_rounding_fail():
    assert caught("linear", lambda x, **rest: kc.ops.linear(x.half().float(), **rest), torch.float32)
    assert caught("softmax", lambda x, dim=-1: x.float().softmax(dim).double(), torch.float64)
    x, weight = normal(4, 576, dtype=torch.float32), kc.quantize(normal(64, 576, dtype=torch.float32, seed=1))
    rounded, coarse = (kc.ops.quantized_linear(kc.quantize(x, bits).dequantize(), weight) for bits in (8, 4))
    assert_matches("quantized_linear", rounded, x, weight, quantize_input=True)
    for result, permitted in ((rounded, False), (coarse, True)):
        with pytest.raises(AssertionError, match="values are wrong"):
            assert_matches("quantized_linear", result, x, weight, quantize_input=permitted)
