"""A fused kernel is held to the error of its parts: a right one passes, and a gain of 2% does not."""

import pytest
import torch
from torch import Tensor

import kernel_core as kc
from kernel_core._measure.memory import copies_on_cpu
from kernel_core._measure.oracle import truth_of
from kernel_core._measure.trial import Fault, check_values
from kernel_core._ops.op import OPS
from kernel_core._ops.samples import Inputs
from kernel_core.testing import assert_matches, check

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture
def norm_linear():
    def wide(t):
        return dict(x=t(3, 8192), gain=t(8192), weight=t(64, 8192))

    @kc.define_op("fused::norm_linear", composite=True, samples=[wide, lambda t: (t(1, 8), t(8), t(3, 8))])
    def norm_linear(x: Tensor, gain: Tensor, weight: Tensor) -> Tensor:
        return kc.ops.linear(kc.ops.rms_norm(x, gain), weight)

    yield norm_linear
    del OPS["fused::norm_linear"]


def test_an_outsiders_composite_gets_its_tolerance_from_its_parts(norm_linear, add_backend):
    def scales_last(x, gain, weight, by=1.0):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        product = (x * gain).to(wide) @ weight.to(wide).T  # a matrix unit takes its operands rounded
        return (product * by * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    def too_large(x, gain, weight):
        return scales_last(x, gain, weight, 1.02)

    add_backend("acme", kc.Kernel(norm_linear, scales_last), kc.Kernel(norm_linear, too_large))
    right, wrong = check("acme").results
    assert right.status == "passed", right.failures
    assert len({each.case.partition(":")[0] for each in wrong.failures}) == len(DTYPES)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weights", ["", "int4, ", "int8 rounded input, ", "int4 groups of 24 rounded input, "])
@pytest.mark.parametrize("op", ["mlp_block", "attention_block"])
def test_a_gain_of_two_percent_fails(op, weights, dtype):
    given = OPS[op].samples[f"{weights}prefill"](Inputs(dtype))
    truth = truth_of(OPS[op], given)
    check_values(truth, [getattr(kc.ops, op)(**copies_on_cpu(given))])
    for gain in (1.02, 0.98):
        with pytest.raises(Fault):
            check_values(truth, [(truth.outputs[0].values * gain).to(dtype)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("op", "sample"), [("mlp_block", "prefill"), ("attention_block", "a small residual")])
def test_so_does_one_on_only_what_a_block_adds_or_writes(op, sample, dtype):
    rounded = next(name for name in OPS[op].samples if name.endswith(f"rounded input, {sample}"))
    for name in sample, rounded:
        truth = truth_of(OPS[op], OPS[op].samples[name](Inputs(dtype)))
        result, *cache = (each.values for each in truth.outputs)
        with pytest.raises(Fault):
            check_values(truth, [(result + 0.02 * (result - truth.arguments["x"])).to(dtype)])
        if cache:
            with pytest.raises(Fault, match="'values' after the call"):
                check_values(truth, [each.to(dtype) for each in (result, cache[0], cache[1] * 1.02)])


@pytest.mark.parametrize(("op", "case"), [("mlp_block", "rows 7"), ("attention_block", "tokens 7")])
def test_check_fails_a_block_that_is_too_large(op, case, add_backend):
    add_backend("acme", kc.Kernel(op, lambda **given: getattr(kc.ops, op)(**given, backend="cpu_ref") * 1.02))
    assert "too large" in check("acme", case=f"bfloat16: {case}").results[0].failures[0].message


@pytest.mark.slow
def test_right_kernels_pass_on_a_trained_models_weights_and_activations():
    """The first token's activations are massive in some layers, and the weights are far from independent."""
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16).requires_grad_(False)
    except OSError as error:
        pytest.skip(f"cannot fetch {name}: {error!s:.200}")
    inputs = {}
    for layer in model.layers:
        layer.post_attention_layernorm.register_forward_pre_hook(lambda norm, args: inputs.update({norm: args[0]}))
    model(torch.tensor([[504, 3575, 282, 4649, 314]]))
    for layer in [model.layers[n] for n in (11, 29)]:
        norm, weights = (
            layer.post_attention_layernorm,
            [each.weight for each in layer.mlp.children() if hasattr(each, "weight")],
        )
        for x in inputs[norm][:, :1], inputs[norm][:, 1:]:
            for given, rounded in (weights, False), ([kc.quantize(each, 8) for each in weights], True):
                result = kc.ops.mlp_block(x, norm.weight, *given, quantize_input=rounded)
                assert_matches("mlp_block", result, x, norm.weight, *given, quantize_input=rounded)
