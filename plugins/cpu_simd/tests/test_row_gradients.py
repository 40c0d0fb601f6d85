"""What the conformance suite does not ask of the row-wise gradients: what they save, their bits, and extreme rows."""

from itertools import product

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@pytest.fixture
def backend(variant, native):
    native("rms_norm")
    torch.manual_seed(0)
    return f"cpu_simd/{variant}"


def leaf(*shape, dtype=torch.float32, scale=1.0, mean=0.0):
    return (torch.randn(shape) * scale + mean).to(dtype).requires_grad_()


def gradients(op, arguments, backend, grad=None, **options):
    outputs = getattr(kc.ops, op)(*arguments, **options, backend=backend)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if grad is None:  # quarters are exact in every dtype
        grad = torch.randint(-8, 8, outputs[0].shape, generator=torch.Generator().manual_seed(1)) / 4
    leaves = [each for each in arguments if each.requires_grad]
    return torch.autograd.grad(outputs, leaves, [grad.to(each.dtype) for each in outputs])


def assert_as_in_float64(op, arguments, backend, grad=None, **options):
    wide = [each.detach().double().requires_grad_() if each.requires_grad else each for each in arguments]
    step = max(torch.finfo(each.dtype).eps for each in arguments if each.is_floating_point())
    found, true = gradients(op, arguments, backend, grad, **options), gradients(op, wide, "cpu_ref", grad, **options)
    for mine, expected in zip(found, true, strict=True):
        assert_close(mine.double(), expected, rtol=0, atol=max(2 * step, 1e-5) * expected.abs().max())


def calls(rows, width, first=torch.float32, second=torch.float32, third=torch.float32):
    x, other = leaf(rows, width, dtype=first), leaf(rows, width, dtype=second)
    return {
        "rms_norm": (x, leaf(width, dtype=second)),
        "add_rms_norm": (x, other, leaf(width, dtype=third)),
        "layer_norm": (x, leaf(width, dtype=second), leaf(width, dtype=third)),
        "gated_activation": (x, other),
        "rope": (x, leaf(width // 2, dtype=second), leaf(width // 2, dtype=third)),
        "softmax": (x,),
        "cross_entropy": (x, torch.randint(width, (rows,))),
    }


OPS = sorted(calls(1, 2))


def saved_by(fn, *arguments, **options):
    """The addresses of the storages that autograd keeps."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        fn(*arguments, **options)
    return {each.untyped_storage().data_ptr() for each in saved}


@pytest.mark.parametrize("op", [each for each in OPS if each != "softmax"])
def test_nothing_but_the_inputs_is_saved(op, backend):
    arguments = calls(5, 40, torch.bfloat16)[op]
    assert saved_by(getattr(kc.ops, op), *arguments, backend=backend) == {each.data_ptr() for each in arguments}


def test_rope_saves_no_x_for_fixed_tables(backend):
    cos, sin = torch.randn(5, 4), torch.randn(5, 4)
    assert saved_by(kc.ops.rope, leaf(5, 8), cos, sin, backend=backend) == {cos.data_ptr(), sin.data_ptr()}


@pytest.mark.parametrize("op", OPS)
def test_dtypes_in_any_mix(op, backend):
    for dtypes in product(FLOATS, repeat=3):
        assert_as_in_float64(op, calls(11, 38, *dtypes)[op], backend)


@pytest.mark.parametrize("op", OPS)
def test_an_incoming_gradient_of_stride_zero(op, backend):
    grad = torch.tensor(0.5) if op == "cross_entropy" else torch.randn(38).expand(11, 38)
    assert_as_in_float64(op, calls(11, 38)[op], backend, grad)
    if op not in ("cross_entropy", "softmax", "layer_norm"):  # the last two give zeros for it
        assert_as_in_float64(op, calls(11, 38)[op], backend, torch.ones(()).expand(11, 38))


@pytest.mark.parametrize("op", OPS)
def test_the_bits_do_not_depend_on_the_number_of_threads(op, backend):
    arguments, threads, found = calls(1100, 72)[op], torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(gradients(op, arguments, backend))
    finally:
        torch.set_num_threads(threads)
    assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_rows_whose_squares_leave_float32(op, scale, backend):
    assert_as_in_float64(op, (leaf(3, 37, scale=scale), leaf(37)), backend, eps=0)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_a_huge_gate_has_a_slope_of_zero_or_one(activation, backend):
    gate = torch.tensor([-1e30, 1e30], requires_grad=True)
    (found,) = gradients("gated_activation", (gate, torch.ones(2)), backend, torch.ones(2), activation=activation)
    assert found.tolist() == [0, 1]


@pytest.mark.parametrize("shape", [(2, 70, 3), (2, 70, 16), (1, 130, 300), (2, 5, 4, 9)])
def test_softmax_down_narrow_and_wide_columns(shape, backend):
    for dim in (1, 1 - len(shape)):
        assert_as_in_float64("softmax", (leaf(*shape, scale=3),), backend, dim=dim)


def test_an_ignored_row_gets_zeros_whatever_it_holds(backend):
    logits = torch.tensor([[torch.nan, 1], [0, 0]], requires_grad=True)
    (found,) = gradients("cross_entropy", (logits, torch.tensor([-100, 1])), backend, torch.ones(()))
    assert found.tolist() == [[0, 0], [0.5, -0.5]]
