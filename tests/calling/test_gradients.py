import gc
import weakref

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernel_core as kc


def run(x, weight, bias=None):
    return torch.nn.functional.linear(x, weight, bias)


def forward(x, weight, bias=None):
    return run(x, weight, bias).view(*x.shape[:-1], -1), (x, weight)


def backward(grads, saved, needs):
    (grad,), (x, weight) = grads, saved
    ways = {"x": lambda: grad @ weight, "weight": lambda: grad.T @ x, "bias": lambda: grad.sum(0)}
    return {name: ways[name]() for name in needs}


def linear(forward=forward, backward=backward, **settings):
    return kc.use(kernels=[kc.Kernel("linear", run, gradient=kc.Gradient(forward, backward))], **settings)


def inputs():
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (5, 4), (5,))]


def test_each_call_gets_the_function_that_suits_it():
    calls, (x, weight, bias) = [], inputs()
    noted = lambda *given: calls.append(given[2]) or backward(*given)  # noqa: E731
    with linear(lambda x, weight, bias: calls.append("forward") or forward(x, weight, bias), noted):
        with torch.no_grad():
            kc.ops.linear(x, weight, bias)
        kc.ops.linear(x, weight.detach(), bias).sum().backward()
    assert calls == ["forward", {"x", "bias"}]


def test_first_second_batched_and_forward_derivatives_are_right():
    with linear():
        assert torch.autograd.gradcheck(kc.ops.linear, inputs(), check_batched_grad=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(kc.ops.linear, inputs())
        square = torch.randn(4, 4, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradgradcheck(lambda x: kc.ops.linear(x, x), [square])


def test_backward_takes_plain_arguments_quantized_weights_and_packs(add_backend):
    seen = {}

    def backward(grads, saved, needs, weight, quantize_input):
        seen.update(quantize_input=quantize_input)
        return {"x": grads[0] @ (weight if isinstance(weight, Tensor) else weight.dequantize())}

    weight, x = kc.quantize(torch.randn(5, 8)), torch.randn(3, 8, requires_grad=True)
    packed = lambda x, weight: (x @ weight.T, ())  # noqa: E731
    plain = lambda x, weight: (x @ weight.dequantize().T, ())  # noqa: E731
    prepare = {"weight": kc.QuantizedWeight.dequantize}
    add_backend(
        "acme",
        kc.Kernel("quantized_linear", run, name="a", gradient=kc.Gradient(packed, backward), prepare=prepare),
        kc.Kernel("quantized_linear", run, name="b", gradient=kc.Gradient(plain, backward)),
    )
    for given, kernel in ((kc.freeze(weight), "acme/a"), (weight, "acme/b")):
        (gradient,) = torch.autograd.grad(kc.ops.quantized_linear(x, given, backend=kernel).sum(), x)
        assert_close(gradient, weight.dequantize().sum(0).expand(3, 8))
    assert seen == {"quantize_input": False}


@pytest.mark.parametrize("backend", ["cpu_simd", "cpu_ref"])
def test_a_quantized_weight_that_is_loaded_between_the_passes_is_an_error(backend):
    layer, other = (kc.kernelize(torch.nn.Sequential(torch.nn.Linear(32, 32)), quantize="int8") for _ in range(2))
    with kc.use(only=[backend]):
        loss = layer(torch.randn(3, 32, requires_grad=True)).sum()
    layer.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_lists_and_several_outputs():
    @kc.define_op("gradients::ends")
    def ends(parts: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        return parts[0] * 2, parts[1] * 3, parts[0].argmax()

    gradient = kc.Gradient(
        lambda parts: (ends.__wrapped__(parts), ()), lambda grads, saved, needs: {"parts": [grads[0] * 2, grads[1] * 3]}
    )
    parts = inputs()[:2]
    with kc.use(kernels=[kc.Kernel(ends, ends.__wrapped__, gradient=gradient)], strict=True):
        assert torch.autograd.gradcheck(lambda *parts: ends(list(parts))[1], parts)
        assert torch.autograd.gradgradcheck(lambda *parts: ends(list(parts))[0], parts)


def test_a_parameter_that_only_forward_leaves_out_is_declined_only_with_gradients():
    with linear(lambda x, weight: forward(x, weight)):
        assert "does not take 'bias'" in kc.explain("linear", *inputs()).candidates[0].reason
        with torch.no_grad():
            assert kc.explain("linear", *inputs()).chosen.backend == "scope"


def test_the_result_and_an_unsaved_input_may_be_written_to_but_not_a_saved_one():
    x, weight, bias = [each.clone() for each in inputs()]
    with linear():
        result = kc.ops.linear(x, weight, bias).relu_()
    bias.add_(1)
    result.sum().backward(retain_graph=True)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_outlives_its_scope_and_recomputes_in_a_checkpoint(reentrant):
    x, weight, _ = inputs()
    with linear(backward=lambda *given: {name: 2 * each for name, each in backward(*given).items()}):
        results = kc.ops.linear(x, weight), checkpoint(kc.ops.linear, x, weight, use_reentrant=reentrant)
    gc.collect()
    sum(results).sum().backward()
    assert_close(x.grad, 4 * weight.sum(0).expand(3, 4))


def test_an_input_from_inference_mode_need_not_be_saved():
    with torch.inference_mode():
        bias = torch.ones(5, dtype=torch.float64)
    with linear():
        assert torch.autograd.gradgradcheck(lambda x, weight: kc.ops.linear(x, weight, bias), inputs()[:2])


def test_the_backward_pass_frees_what_was_saved():
    x, weight, _ = inputs()
    hidden = x * 2
    memory = weakref.ref(hidden.untyped_storage())
    with linear():
        loss = kc.ops.linear(hidden, weight).sum()
    del hidden
    assert memory() is not None
    loss.backward()
    assert memory() is None


def test_a_tensor_is_saved_once_and_not_at_all_if_no_gradient_reads_it():
    def count(x, weight):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
            kc.ops.linear(x, weight)
        return sorted(saved)

    x, weight, _ = inputs()
    with linear(lambda x, weight: (run(x, weight), (x if weight.requires_grad else None, weight))):
        assert count(x, weight) == [x.shape, weight.shape]
        assert count(x, weight.detach()) == [weight.shape]
        assert torch.autograd.gradgradcheck(lambda x: kc.ops.linear(x.sin(), weight.detach()).square(), [x])


@pytest.mark.parametrize(
    ("given", "message"), [({"factor": []}, "'factor'"), ({"x": ["y"]}, "'y'"), ({"x": 1}, "1"), (["x"], "a dict")]
)
def test_kept_for_names_tensors(given, message):
    def scaled(x: Tensor, factor: float) -> Tensor:
        return x * factor

    with pytest.raises(kc.ArgumentError, match=f"kept_for.*{message}"):
        kc.define_op("gradients::scaled", kept_for=given)(scaled)


def test_an_unavailable_backward_is_a_fallback():
    def refuse(grads, saved, needs):
        raise kc.KernelUnavailable("it does not compile")

    with linear(backward=refuse):
        assert torch.autograd.gradcheck(kc.ops.linear, inputs())
        assert torch.autograd.gradcheck(lambda *given: checkpoint(kc.ops.linear, *given, use_reentrant=False), inputs())
    with linear(backward=refuse, strict=True):
        loss = kc.ops.linear(*inputs()).sum()
    with pytest.raises(kc.NoKernelError, match="it does not compile"):
        loss.backward()


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        (dict(forward=run), "forward returned a Tensor, expected"),
        (dict(forward=lambda x, weight: (run(x, weight), (x, 1.0))), "forward saves float"),
        (dict(backward=lambda grads, saved, needs: saved), "backward returned a tuple"),
        (dict(backward=lambda grads, saved, needs: {"x": saved[0]}), "gave None for 'weight'"),
        (dict(backward=lambda grads, saved, needs: {"x": saved[0][None]}), r"the shape \[1, 3, 4\] for 'x'"),
        (dict(backward=lambda grads, saved, needs: {"x": saved[0].long()}), "gave integers for 'x'"),
        (dict(backward=lambda grads: {}), "must begin with the parameters grads, saved and needs"),
        (dict(backward=lambda grads, saved, needs, x: {}), "takes the tensor 'x'"),
        (dict(backward=lambda grads, saved, needs, eps: {}), "unknown parameter 'eps'"),
        (dict(forward=lambda x: x), "the forward of kernel scope/run lacks the parameter 'weight'"),
    ],
)
def test_a_mistake_is_named(passes, message):
    with pytest.raises(kc.KernelCoreError, match=message), linear(**passes):
        kc.ops.linear(*inputs()[:2]).sum().backward()


def test_an_op_that_writes_takes_no_gradient_record():
    kernel = kc.Kernel("attention_block", lambda **_: None, gradient=kc.Gradient(forward, backward))
    with pytest.raises(kc.ArgumentError, match="declare differentiable=True"):
        kc.use(kernels=[kernel])
