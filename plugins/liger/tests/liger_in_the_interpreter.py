"""Run by test_liger.py in a process of its own, since starting the interpreter changes Triton for good."""

import os
from dataclasses import replace
from functools import partial
from math import inf
from types import SimpleNamespace

import kernel_core_liger
import numpy as np
import pytest
import torch
from gpu_check import interpreter

import kernel_core as kc
from kernel_core.testing import assert_conforms, assert_matches

LIGER = "interpreted"
OPS = ["rms_norm", "add_rms_norm", "layer_norm", "gated_activation", "rope", "cross_entropy"]


@pytest.fixture(scope="module", autouse=True)
def _serving_cpu_tensors():
    interpreter.start(bfloat16_arithmetic=True)
    import triton.language as tl
    from liger_kernel.ops import fused_add_rms_norm, geglu, layer_norm, rms_norm
    from triton.runtime.interpreter import TensorHandle

    # The interpreter lacks libdevice.
    rms_norm.rsqrt = layer_norm.rsqrt = fused_add_rms_norm.rsqrt = tl.rsqrt
    geglu.tanh = lambda x: tl.tensor(TensorHandle(np.tanh(x.handle.data), tl.float32), x.type)
    backend = replace(kernel_core_liger.provides_backend(), name=LIGER, device_type="cpu", unavailable=None)
    hooks = dict(provides_backend=kc.hookimpl(lambda: backend), kernel_for_op=kernel_core_liger.kernel_for_op)
    kc.register(SimpleNamespace(**hooks))


@pytest.mark.parametrize("op", OPS)
def test_conformance(op):
    (result,) = assert_conforms(LIGER, ops=op, quick="KC_ALL_CASES" not in os.environ).results
    assert result.gradients > result.cases / 3
    assert result.cases > result.declined


def training_call(op):
    """Contiguous, so that Liger gets these very tensors unless the adapter copies them."""
    torch.manual_seed(0)
    x, other, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((3, 8), (3, 8), 8, 8))
    return {
        "rms_norm": [x, weight],
        "add_rms_norm": [x, other, weight],
        "layer_norm": [x, weight, bias],
        "gated_activation": [x, other],
        "rope": [x, *torch.randn(2, 3, 4)],
        "cross_entropy": [x, torch.tensor([1, -100, 7])],
    }[op]


def assert_gradients_match(function, leaves, passes=1):
    with kc.use(strict=True):  # so that the reference cannot stand in for a backward pass
        results = [function(backend=name) for name in (LIGER, "cpu_ref")]
    ours, true = (each if isinstance(each, tuple) else (each,) for each in results)
    for _ in range(passes):
        incoming = [torch.randn_like(each) for each in true]
        expected = torch.autograd.grad(true, leaves, incoming, retain_graph=True)
        given = [each.clone() for each in incoming]
        torch.testing.assert_close(torch.autograd.grad(ours, leaves, given, retain_graph=True), expected)
        torch.testing.assert_close(given, incoming, rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
def test_two_backward_passes_are_right_and_overwrite_nothing(op):
    arguments = training_call(op)
    assert_gradients_match(partial(getattr(kc.ops, op), *arguments), [x for x in arguments if x.requires_grad], 2)
    with torch.no_grad():  # the inputs still have `requires_grad`
        getattr(kc.ops, op)(*arguments, backend=LIGER)
    torch.testing.assert_close(arguments, training_call(op), rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS[:4])
def test_each_input_alone_needs_a_gradient(op):
    arguments = training_call(op)
    for leaf in arguments:
        function = partial(getattr(kc.ops, op), *[each if each is leaf else each.detach() for each in arguments])
        assert_gradients_match(lambda backend, function=function: sum(function(backend=backend)), [leaf])


def test_a_vocabulary_whose_first_block_is_masked():
    logits, target = torch.randn(4, 40_000), torch.tensor([39_000, 5, 5, 5])
    logits[0, :35_000] = logits[2, :35_000] = logits[3] = -inf  # finite, plain, infinite and NaN losses
    assert_matches(
        "cross_entropy",
        kc.ops.cross_entropy(logits, target, reduction="none", backend=LIGER),
        logits,
        target,
        reduction="none",
    )
    leaf = logits[:2].requires_grad_()
    assert_gradients_match(partial(kc.ops.cross_entropy, leaf, target[:2]), [leaf])


def test_a_batch_with_every_row_ignored_has_a_gradient_of_zero():
    logits = torch.randn(2, 5, requires_grad=True)
    assert_gradients_match(partial(kc.ops.cross_entropy, logits, torch.full((2,), -100)), [logits])


def test_a_scaled_float16_loss_keeps_small_gradients():
    logits, target = torch.zeros(64, 20_000, dtype=torch.float16, requires_grad=True), torch.arange(64)
    found, true = (
        torch.autograd.grad(kc.ops.cross_entropy(logits, target, backend=name) * 2**14, logits)
        for name in (LIGER, "cpu_ref")
    )
    torch.testing.assert_close(found, true, rtol=4e-3, atol=0)


def test_float16_gates_are_declined_because_liger_misses_the_tolerance():
    from liger_kernel.ops.swiglu import swiglu_forward

    gate, up = torch.full((1, 4), 3 * 2.0**-24).half(), torch.full((1, 4), 3e4).half()
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_matches("gated_activation", swiglu_forward(gate, up)[2], gate, up)
    with pytest.raises(kc.NoKernelError, match="has dtype float16"):
        kc.ops.gated_activation(gate, up, backend=LIGER)
