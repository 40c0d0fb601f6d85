"""The gradients of linear, quantized_linear and linear_cross_entropy, beyond the conformance suite's sizes."""

import random
from dataclasses import replace
from math import inf, nan

import pytest
import torch
from kernel_core_cpu_simd._torch_routes import TORCH_ROUTES
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import kernel_core as kc
from kernel_core.testing import assert_conforms, assert_matches

from .test_native_arguments import bad_values
from .test_products import FLOATS, laid_out

# Both sides of a register tile, a panel, a group of rows, a chain of sums and a block.
SIZES = [1, 5, 8, 17, 32, 49, 100, 144, 390]
LAYOUTS = ["dense", "transposed", "stepped"]
(BY_TORCH,) = TORCH_ROUTES["linear"]


def assert_close(result, expected):
    precision = max(torch.finfo(result.dtype).eps, 1e-5)
    peak = float(expected.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=precision * peak, equal_nan=True)


def shapes(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    return [(*(pick(SIZES) for _ in range(3)), pick) for _ in range(25)] + [
        (*sizes, pick) for sizes in ((1030, 20, 9), (9, 790, 20), (9, 20, 790))
    ]


def padded(grad):
    return grad.masked_fill(torch.rand(*grad.shape[:-1], 1) < 0.4, 0)


def gradients(function, grad, *inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad)


def saved_by(function, *args, **kwargs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        function(*args, **kwargs)
    return [tuple(each.shape) for each in saved]


@pytest.fixture(params=["native", "torch"])
def either_route(request):
    """Torch's route would decline these sizes, and on some CPUs every call that needs a gradient."""
    with kc.use(kernels=[replace(BY_TORCH, accepts=None)] if request.param == "torch" else []):
        yield


def test_dense_passes_at_every_tile_size(native):
    for rows, inputs, outputs, pick in shapes(0):
        x, weight, grad, residual = (
            laid_out(each.to(pick(FLOATS)), pick(LAYOUTS))
            for each in map(torch.randn, ((rows, inputs), (outputs, inputs), (rows, outputs), (rows, outputs)))
        )
        grad, bias, scale, transposed = padded(grad), torch.randn(outputs), pick([1, -0.3]), pick([False, True])
        product = x.double() @ weight.double().T
        assert_close(native("linear_forward")(x, weight, bias), product + bias)
        assert_close(native("linear_forward")(x, weight, None, residual, scale), product * scale + residual)
        of_x, of_weight, of_bias = native("linear_backward")(grad, weight, x, True, True, transposed, scale)
        assert_close(of_x, grad.double() @ weight.double() * scale)
        assert_close(of_weight.T if transposed else of_weight, grad.double().T @ x.double() * scale)
        assert_close(of_bias, grad.double().sum(0))


@pytest.mark.parametrize("bits", [8, 4])
def test_codes_at_every_tile_and_group_size(native, bits):
    for rows, inputs, outputs, pick in shapes(bits):
        weight = kc.quantize(torch.randn(outputs, inputs), bits, pick([8, 16, 24, 32, 48, 96, 1024]))
        grad = padded(torch.randn(rows, outputs).to(pick(FLOATS)))
        expected = grad.double() @ weight.dequantize(torch.float64)
        assert_close(native("quantized_linear_backward")(grad, weight), expected)


@pytest.mark.parametrize("poisoned", [None, "x", "weight", "grad"])
@pytest.mark.parametrize("poison", [nan, inf])
def test_rows_of_zeros_hide_no_nan(either_route, poisoned, poison):
    given = dict(x=torch.randn(2, 20, 40), weight=torch.randn(33, 40), grad=torch.randn(2, 20, 33))
    given["grad"][:, 12:], given["grad"][0, 14, 32] = 0, 1e-3  # one row only ends in something
    if poisoned:
        given[poisoned][..., 17, 30] = poison
    inputs = given["x"], given["weight"], torch.randn(33)
    expected = gradients(functional.linear, given["grad"].double(), *(each.double() for each in inputs))
    for result, wanted in zip(gradients(kc.ops.linear, given["grad"], *inputs), expected, strict=True):
        assert_close(result, wanted)


def test_torchs_route_does_not_multiply_rows_of_zeros():
    grad, saved = torch.randn(30, 8), (torch.randn(30, 5), torch.randn(8, 5))
    grad[10:] = 0
    with FlopCounterMode(display=False) as counter:
        BY_TORCH.gradient.backward([grad], saved, {"x", "weight"})
    assert counter.get_total_flops() == 2 * (2 * 11 * 8 * 5)


@pytest.mark.slow
def test_torchs_route_conforms_with_gradients_on_any_cpu():
    def as_on_intel(call):
        device = kc.Device("cpu", vendor="intel", features={"avx512_bf16", "amx_fp16"})
        return BY_TORCH.accepts(kc.Call("linear", dict(call), device, needs_grad=call.needs_grad))

    class Plugin:
        @kc.hookimpl
        def provides_backend(self):
            return kc.Backend("as_on_intel", device_type="cpu")

        @kc.hookimpl
        def kernel_for_op(self, op):
            return [replace(BY_TORCH, accepts=as_on_intel)]

    kc.register(plugin := Plugin())
    try:
        (result,) = assert_conforms("as_on_intel", ops="linear").results
    finally:
        kc.unregister(plugin)
    assert result.gradients >= 12  # its four samples in each dtype


def test_x_is_saved_only_for_a_weight_that_learns(either_route):
    x, weight = torch.randn(30, 8, requires_grad=True), torch.randn(5, 8)
    assert saved_by(kc.ops.linear, x, weight) == [(5, 8)]
    assert (30, 8) in saved_by(kc.ops.linear, x, weight.requires_grad_())


def test_a_transposed_weights_gradient_is_laid_out_like_it(either_route):
    weight = torch.randn(8, 5).T
    assert gradients(kc.ops.linear, torch.randn(30, 5), torch.randn(30, 8), weight)[1].stride() == weight.stride()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_quantized_layer_saves_nothing_and_computes_as_usual(frozen):
    x, codes, grad = torch.randn(30, 64, requires_grad=True), kc.quantize(torch.randn(20, 64)), torch.randn(30, 20)
    weight, options = kc.freeze(codes) if frozen else codes, dict(quantize_input=True, backend="cpu_simd")
    assert saved_by(kc.ops.quantized_linear, x, weight, **options) == []
    result = kc.ops.quantized_linear(x, weight, **options)
    assert torch.equal(result, kc.ops.quantized_linear(x.detach(), weight, **options))
    assert_close(*torch.autograd.grad(result, x, grad), grad.double() @ codes.dequantize(torch.float64))


def loss_of_each_row(x, weight, bias, target, softcap=None):
    logits = functional.linear(x, weight, bias)
    return functional.cross_entropy(
        softcap * (logits / softcap).tanh() if softcap else logits, target, reduction="none"
    )


@pytest.mark.parametrize(
    ("rows", "classes", "dtype", "softcap"),
    [(1300, 20, torch.float32, None), (1300, 20, torch.bfloat16, None), (9, 3100, torch.float32, 4.0)],
)
def test_the_loss_across_tiles(native, rows, classes, dtype, softcap):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype) for shape in ((rows, 19), (classes, 19), (classes,))]
    (x, weight, bias), target, grad = inputs, torch.randint(classes, (rows,)), torch.rand(rows)
    target[::7] = -100
    loss, summaries, slopes = native("linear_cross_entropy_forward")(
        x, weight, target, bias, -100, "none", softcap, True
    )
    assert_matches("linear_cross_entropy", loss, x, weight, target, bias, reduction="none", softcap=softcap)
    of_head = native("linear_cross_entropy_backward")(
        grad, summaries, x, weight, target, bias, -100, softcap, True, True
    )
    wide = [each.double() for each in inputs]
    expected = gradients(lambda *given: loss_of_each_row(*given, target, softcap), grad.double(), *wide)
    for result, wanted in zip([(slopes * grad[:, None]).to(dtype), *of_head], expected, strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_a_frozen_head_gives_xs_gradient_and_saves_no_logits(bits):
    x, target, weight = torch.randn(40, 24, requires_grad=True), torch.randint(3100, (40,)), torch.randn(3100, 24)
    head = kc.quantize(weight, bits) if bits else weight
    arguments, values = (x, kc.freeze(head), target), head.dequantize(torch.float64) if bits else weight.double()
    assert {*saved_by(kc.ops.linear_cross_entropy, *arguments)} <= {(40,), (40, 24), (3100, 24)}
    (expected,) = gradients(lambda x: loss_of_each_row(x, values, None, target).mean(), None, x.double())
    assert_close(*torch.autograd.grad(kc.ops.linear_cross_entropy(*arguments, backend="cpu_simd"), x), expected)


def test_a_confident_rows_gradient_keeps_its_digits():
    """The logits are exact in float32, since the gradient's relative error is their absolute one."""
    weight, target = torch.randn(2000, 256).sign() / 16, torch.tensor([3, 1999])
    x = 24 * weight[target]
    (expected,) = gradients(lambda x: loss_of_each_row(x, weight.double(), None, target).mean(), None, x.double())
    assert expected.abs().max() < 1e-6
    assert_close(*gradients(lambda x: kc.ops.linear_cross_entropy(x, weight, target), None, x), expected)


def test_a_loss_scale_keeps_a_confident_rows_gradient_in_float16():
    torch.manual_seed(0)
    weight, target = functional.normalize(torch.randn(2000, 256)).half(), torch.tensor([3, 1999])
    x, scale = 24 * weight[target], torch.tensor(2.0**20)
    (expected,) = gradients(lambda x: loss_of_each_row(x, weight.double(), None, target).mean(), scale, x.double())
    assert_close(*gradients(lambda x: kc.ops.linear_cross_entropy(x, weight, target), scale, x), expected)


def test_no_bit_depends_on_the_number_of_threads():
    inputs, target = (torch.randn(200, 400), torch.randn(1700, 400) / 20, torch.randn(1700)), torch.arange(200)
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 5):
            torch.set_num_threads(threads)
            found.append(gradients(lambda x, w, b: kc.ops.linear_cross_entropy(x, w, target, b), None, *inputs))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))


def good_calls():
    x, weight, grad = torch.ones(3, 8), torch.ones(4, 8), torch.ones(3, 4)
    head = dict(x=x, weight=weight, target=torch.arange(3), bias=torch.ones(4), ignore_index=-100, softcap=2.0)
    of_rows = dict(grad=torch.ones(3), summaries=torch.ones(3, 3), for_weight=True, for_bias=True)
    return {
        "linear_forward": dict(x=x, weight=weight, residual=grad, scale=2.0),
        "linear_backward": dict(grad=grad, weight=weight, x=x, for_bias=True, scale=2.0),
        "quantized_linear_backward": dict(grad=grad, weight=kc.quantize(weight)),
        "linear_cross_entropy_forward": dict(head, reduction="mean", for_x=True),
        "linear_cross_entropy_backward": head | of_rows,
    }


@pytest.mark.parametrize("name", good_calls())
def test_every_bad_argument_is_refused(name, native):
    fn, good = native(name), good_calls()[name]
    fn(**good)
    for key, value in good.items():
        for bad in bad_values(value):
            if (key, bad is None) != ("softcap", True):
                with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
                    fn(**{**good, key: bad})
