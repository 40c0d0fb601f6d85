import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import kernel_core as kc


def test_gradcheck(op, small_call, trap):
    fn, tensors, _ = small_call(torch.float64, requires_grad=True)
    # quantized_matmul's result is float32 whatever its inputs; it is linear in each, so a long step is exact.
    steps = {"eps": 1e-1, "atol": 1e-3} if op == "quantized_matmul" else {}
    assert torch.autograd.gradcheck(fn, tensors, check_forward_ad=True, **steps)
    assert torch.autograd.gradgradcheck(fn, tensors, **steps)


def test_a_gradient_for_any_one_input_takes_a_differentiable_route(small_call, trap):
    fn, tensors, _ = small_call()
    for tensor in tensors:
        fn(*tensors)  # caches the route without gradients
        with trap:
            (gradient,) = torch.autograd.grad(
                fn(*[t.requires_grad_(t is tensor) for t in tensors]).square().sum(), tensor
            )
        assert gradient.any()
        tensor.requires_grad_(False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_reach_optimized_kernels_when_no_gradient_is_needed(mode):
    x, weight = torch.randn(2, 8), torch.nn.Parameter(torch.ones(8))
    assert kc.ops.rms_norm(x, weight).requires_grad
    with mode(), kc.trace() as trace:
        result = kc.ops.rms_norm(x * 1, weight)
    assert (trace.records[0].backend, result.is_inference()) == ("cpu_simd", mode is torch.inference_mode)


def test_neither_inputs_nor_incoming_gradients_are_overwritten():
    def losses(ops, logits):
        normed, residual = ops.add_rms_norm(logits, logits)
        output = normed + residual + normed
        return ops.cross_entropy(output, torch.tensor([1, 2])) + ops.cross_entropy(output, torch.tensor([0, 3]))

    class Torch:
        cross_entropy = F.cross_entropy
        add_rms_norm = staticmethod(lambda x, r: (F.rms_norm(x + r, [4], eps=1e-6), x + r))

    logits, incoming = torch.randn(2, 4, requires_grad=True), torch.tensor(3.0)
    before = logits.detach().clone()
    assert_close(*[torch.autograd.grad(losses(ops, logits), logits, incoming) for ops in (kc.ops, Torch)])
    assert torch.equal(logits, before)
    assert incoming == 3


TORCH = {
    "rms_norm": lambda x, weight, offset: F.rms_norm(x, [8], (weight + offset).to(x.dtype)),
    "add_rms_norm": lambda x, residual, weight: F.rms_norm(x + residual, [8], weight) + (x + residual),
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, [8], weight, bias),
    "softmax": lambda x: x.softmax(-1),
    "gated_activation": lambda gate, up, activation: F.gelu(gate) * up,
    "attention": lambda q, k, v, causal: F.scaled_dot_product_attention(
        q, k, v, torch.ones(3, 5).tril(2).bool(), enable_gqa=True
    ),
    "linear": lambda x, weight, bias: F.linear(x, weight, bias),
    "cross_entropy": lambda logits, target: F.cross_entropy(logits, target),
    "quantized_linear": lambda x, weight, bias: F.linear(x, weight.dequantize(), bias),
}


@pytest.mark.parametrize("first", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_autocast_gives_torchs_dtypes(op, small_call, first, requires_grad):
    fn, tensors, arguments = small_call(requires_grad=requires_grad)
    x = tensors[0].to(first)
    plain = fn() if op == "attention" else fn(x)  # caches the route without autocast
    for lower in (torch.bfloat16, torch.float16)[: 2 if first == torch.float32 else 1]:
        with torch.autocast("cpu", lower):
            result = fn(x)
            # rope, quantized_matmul and the blocks have no torch equivalent, and are left alone.
            expected = TORCH[op](**{**arguments, next(iter(arguments)): x}) if op in TORCH else plain
        assert_close(result, expected, rtol=5e-2, atol=5e-2)
    if requires_grad:
        assert all(g.dtype == torch.float32 for g in torch.autograd.grad(result.sum(), tensors))
