"""The fused decoder blocks, beyond the conformance suite: long inputs, their limits, and bad arguments."""

import pytest
import torch

import kernel_core as kc
from kernel_core.testing import assert_matches, samples

pytestmark = pytest.mark.skipif(
    kc.explain("mlp_block", **dict(samples("mlp_block"))["gelu"]).chosen.backend != "cpu_simd",
    reason="the blocks have no portable variant",
)
SAMPLE = {"attention_block": "int8 rounded input, Qwen2 biases", "mlp_block": "int8 rounded input, gelu_tanh"}


@pytest.fixture(params=sorted(SAMPLE))
def op(request):
    return request.param


@pytest.fixture
def given(op):
    return dict(samples(op))[SAMPLE[op]]


def test_an_input_too_long_for_one_pass(op, given):
    generator = torch.Generator().manual_seed(0)
    given["x"] = torch.randn(4000, 3, 40, generator=generator)
    if op == "attention_block":
        given["keys"], given["values"] = torch.randn(2, 4000, 2, 4, 16, generator=generator)
        given["cos"], given["sin"] = torch.rand(2, 4000, 3, 8, generator=generator)
    assert_matches(op, getattr(kc.ops, op)(**given, backend="cpu_simd"), **given)


def test_many_dense_float32_rows_are_left_to_torchs_product():
    dense = {f"{name}_weight": torch.ones(160, 160) for name in ("gate", "up", "down")}
    dense |= dict(x=torch.ones(1000, 160), norm_weight=torch.ones(160))
    reasons = [each.reason for each in kc.explain("mlp_block", **dense).candidates if each.backend == "cpu_simd"]
    assert "torch's matrix product is faster for many rows of a dense weight" in reasons


@pytest.mark.parametrize(
    ("form", "fused"), [(None, False), ((4, 32), False), ((8, 16), False), ((8, 64), True)], ids=str
)
def test_an_input_that_could_not_be_rounded_is_left_to_the_parts(form, fused):
    given, up = dict(samples("mlp_block"))[SAMPLE["mlp_block"]], torch.ones(72, 40)
    given["up_weight"] = kc.quantize(up, *form) if form else up
    assert (kc.explain("mlp_block", **given).chosen.name != "parts") == fused


def test_called_directly_a_block_refuses_any_tensor_of_another_size(op, given, native):
    fn = native(op)
    fn(**given)
    for name, good in given.items():
        if isinstance(good, (torch.Tensor, kc.QuantizedWeight)):
            wider = [*good.shape[:-1], good.shape[-1] + 1]
            for bad in (torch.ones(wider), torch.ones(()), torch.ones(1, 1, 1, 1, 0), "text"):
                with pytest.raises((TypeError, ValueError), match=f"^{op}: "):
                    fn(**given | {name: bad})


def test_called_directly_a_cache_without_room_is_refused(native):
    given = dict(samples("attention_block"))["a prompt after a cache"]
    for cut in (given["keys"][:, :, :4], given["keys"][:1], given["keys"][:, :0]):
        with pytest.raises(ValueError, match="a place for each token"):
            native("attention_block")(**given | dict(keys=cut, values=cut))


def test_the_tolerance_allows_for_an_outlier_input_that_meets_tiny_weights():
    """Real models have these. The outlier coarsens the rounding of its whole group, yet its own term is small."""
    given = dict(samples("mlp_block"))["prefill"] | dict(quantize_input=True)
    given["norm_weight"][::32] = 100
    for name in ("gate_weight", "up_weight"):
        given[name][:, ::32] = 0
    given |= {name: kc.quantize(given[name]) for name in ("gate_weight", "up_weight", "down_weight")}
    assert_matches("mlp_block", kc.ops.mlp_block(**given, backend="cpu_simd"), **given)
