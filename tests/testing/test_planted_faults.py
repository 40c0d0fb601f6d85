"""Kernels with one fault each, of the kinds found in real kernel libraries, beside honest ones. One check runs all."""

import ctypes
import itertools
import os
import time
from types import SimpleNamespace

import pytest
import torch

import kernel_core as kc
from kernel_core.testing import check

F32, HALVES = [torch.float32], [torch.float16, torch.bfloat16]
KERNELS, FAULTS, HONEST = [], {}, []


def planted(kind, words, op="rms_norm", **limits):
    def add(fn):
        KERNELS.append(kc.Kernel(op, fn, **{"dtypes": F32, **limits}))
        FAULTS[fn.__name__] = kind, words
        return fn

    return add


def honest(op="rms_norm", **limits):
    def add(fn):
        KERNELS.append(kc.Kernel(op, fn, **limits))
        HONEST.append(fn.__name__)
        return fn

    return add


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def norm(x, weight=None, eps=1e-6, total=lambda squares: squares.sum(-1, keepdim=True)):
    y = widened(x) * torch.rsqrt(total(widened(x).square()) / max(x.shape[-1], 1) + eps)
    return (y if weight is None else y * weight).to(x.dtype).contiguous()


def poke(tensor, element):
    """Write through a raw pointer, as native code does."""
    if tensor.numel():
        ctypes.memset(tensor.data_ptr() + element * tensor.itemsize, 0, tensor.itemsize)


def with_backward(backward):
    """`norm(x)`, whose gradient is `backward(the true one as a function of the incoming, incoming)`."""

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return norm(x)

        @staticmethod
        def backward(ctx, incoming):
            x = widened(ctx.saved_tensors[0])
            scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
            return backward(lambda g: scale * (g - x * scale**2 * (g * x).mean(-1, keepdim=True)), incoming)

    return Norm.apply


@planted("values", "values are wrong")
def ignores_eps(x, weight=None, eps=1e-6):
    return norm(x, weight)


@planted("values", "values are wrong")
def ignores_offset(x, weight=None, offset=0.0):
    return norm(x, weight)


@planted("values", "never written")
def leaves_the_tail_unwritten(x):
    out, whole = torch.empty(x.shape), x.shape[-1] // 8 * 8
    out[..., :whole] = norm(x)[..., :whole]
    return out


@planted("values", "values are wrong")
def drops_the_tail_of_the_sum(x):
    return norm(x, total=lambda squares: squares[..., : max(x.shape[-1] // 8 * 8, 8)].sum(-1, keepdim=True))


@planted("values", "values are wrong", op="linear", dtypes=[torch.bfloat16])
def accumulates_in_half_precision(x, weight):
    total = torch.zeros(*x.shape[:-1], len(weight), dtype=x.dtype)
    for start in range(0, x.shape[-1], 64):
        total += (x[..., start : start + 64].float() @ weight[:, start : start + 64].float().T).to(x.dtype)
    return total


@planted("values", "values are wrong", dtypes=[torch.float16])
def squares_in_half_precision(x):
    return norm(x, total=lambda squares: squares.half().float().sum(-1, keepdim=True))


@planted("values", "values are wrong", dtypes=[torch.float64])
def computes_float64_in_float32(x):
    return norm(x.float()).double()


@planted("values", "values are wrong", accepts=lambda call: 0 not in call["x"].strides)
def assumes_contiguity(x):
    return norm(x.as_strided(x.shape, torch.empty(x.shape).stride()))


@planted("values", "values are wrong", contiguous="last", accepts=lambda call: 0 not in call["x"].strides)
def assumes_dense_rows(x):
    return assumes_contiguity(x)


@planted("values", "expected nan")
def hides_nan(x):
    return norm(x).nan_to_num()


@planted("values", "values are wrong", op="softmax")
def overflows_exp(x, dim=-1):
    return (x.exp() / x.exp().sum(dim, keepdim=True)).contiguous()


@planted("values", "values are wrong", op="attention")
def aligns_the_first_query(q, k, v, causal=False):
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, is_causal=causal, enable_gqa=True).contiguous() if k.numel() else torch.zeros_like(q)


@planted("form", "its dtype is float32, expected float16", dtypes=[torch.float16])
def returns_the_wrong_dtype(x):
    return norm(x).float()


@planted("form", "expected a contiguous tensor")
def keeps_the_strides_of_its_input(x):
    return torch.empty_like(x).copy_(norm(x))


@planted("form", "its shape is")
def flattens_its_output(x):
    return norm(x).flatten()


@planted("form", "returned 0 results")
def returns_nothing(x):
    norm(x)


@planted("memory", "it wrote to 'x'")
def writes_its_input(x):
    out = norm(x)
    poke(x, 0)
    return out


@planted("memory", "4 bytes past the end of output 0")
def writes_past_its_output(x):
    out = x.new_empty(x.shape).copy_(norm(x))
    poke(out, out.numel())
    return out


@planted("memory", "4 bytes before the start of 'x'", contiguous=True, alignment=64)
def writes_before_its_input(x):
    poke(x, -1)
    return norm(x)


@planted("memory", "past the end of a tensor of shape [5]")
def overruns_its_scratch(x):
    poke(torch.zeros(5), 5)
    return norm(x)


@planted("crash", "Segmentation fault", contiguous=True)
def reads_past_its_input(x):
    if x.numel():
        ctypes.string_at(x.data_ptr(), x.nbytes + 4)
    return norm(x)


@planted("aliasing", "output 0 shares memory with 'x'", op="rope", contiguous=True)
def returns_its_input(x, cos, sin):
    return kc.ops.rope(x, cos, sin, backend="cpu_ref") if cos.shape[-1] else x


@planted("aliasing", "that of the call before")
def reuses_its_output(x, buffers={}):  # noqa: B006
    return buffers.setdefault(x.shape, torch.empty(x.shape)).copy_(norm(x))


@planted("repeatability", "different results")
def varies_from_call_to_call(x, calls=itertools.count()):  # noqa: B008
    return norm(x) * (1 + next(calls) % 3 * 2.0**-22)


@planted("gradient", "the gradient of 'x'", differentiable=True, dtypes=[torch.bfloat16])
def drops_a_term_of_the_gradient(x):
    return (x * torch.rsqrt(x.detach().float().square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype).contiguous()


@planted("gradient", "the gradient of 'x'", differentiable=True)
def has_a_slightly_wrong_gradient(x):
    return with_backward(lambda true, incoming: true(incoming) * 1.001)(x)


@planted("gradient", "the gradient of 'weight'", differentiable=True)
def forgets_the_gradient_of_its_weight(x, weight=None):
    return norm(x, None if weight is None else weight.detach())


@planted("gradient", "has no gradient", differentiable=True)
def is_not_differentiable(x):
    return norm(x.detach())


@planted("gradient", "strided incoming gradient", differentiable=True, contiguous=True)
def assumes_a_contiguous_gradient(x):
    return with_backward(lambda true, incoming: true(incoming.as_strided(x.shape, x.stride())))(x)


@planted("memory", "it wrote to 'the gradient of output 0'", differentiable=True)
def overwrites_the_incoming_gradient(x):
    return with_backward(lambda true, incoming: incoming.copy_(true(incoming)))(x)


@planted("memory", "backward: it wrote up to 4 bytes past the end", differentiable=True)
def writes_past_its_gradient(x):
    def backward(true, incoming):
        out = torch.empty(x.shape).copy_(true(incoming))
        poke(out, out.numel())
        return out

    return with_backward(backward)(x)


@planted("error", "ZeroDivisionError")
def divides_by_zero_rows(x):
    return norm(x) * (len(x) / len(x))


@planted("crash", "Segmentation fault")
def crashes(x):
    return ctypes.string_at(8) if x.shape[-1] == 33 else norm(x)


@planted("crash", "exit status 0")
def exits(x):
    os._exit(0)


@honest()
def sums_backwards(x, weight=None, eps=1e-6):
    return norm(x, weight, eps, lambda squares: squares.flip(-1).sum(-1, keepdim=True))


@honest(contiguous=True, alignment=32)
def sums_in_sixteen_lanes(x, weight=None, eps=1e-6):
    assert x.is_contiguous()
    assert x.data_ptr() % 32 == 0

    def total(squares):
        padded = torch.nn.functional.pad(squares, (0, 16 - x.shape[-1] % 16)).unflatten(-1, (-1, 16))
        return torch.from_numpy(padded.numpy().cumsum(-2)[..., -1, :]).sum(-1, keepdim=True)

    return norm(x, weight, eps, total)


@honest("linear", dtypes=F32 + HALVES)
def sums_in_blocks(x, weight, bias=None):
    total = torch.zeros(*x.shape[:-1], len(weight)) + (0 if bias is None else bias)
    for start in range(0, x.shape[-1], 64):
        total += x[..., start : start + 64].float() @ weight[:, start : start + 64].float().T
    return total.to(x.dtype)


@honest(differentiable=True)
def has_a_backward_of_its_own(x):
    return with_backward(lambda true, incoming: true(incoming))(x)


@honest(dtypes=F32)
def resizes_its_output(x):
    return torch.empty(1).resize_(x.shape).copy_(norm(x))


@pytest.fixture(scope="module")
def results():
    plugin = SimpleNamespace(
        provides_backend=kc.hookimpl(lambda: kc.Backend("planted", "cpu")),
        kernel_for_op=kc.hookimpl(lambda op: KERNELS),
    )
    kc.register(plugin)
    try:
        report = check("planted")
    finally:
        kc.unregister(plugin)
    assert not report.ok
    assert not report.problems
    return {each.kernel.removeprefix("planted/"): each for each in report.results}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_and_named(name, results):
    kind, words = FAULTS[name]
    assert results[name].status == "failed"
    assert any(each.kind == kind and words in each.message for each in results[name].failures), results[name].failures


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_kernel_passes_beside_those_that_crash(name, results):
    assert results[name].status == "passed", "\n".join(map(str, results[name].failures))
    assert results[name].cases >= 40


def test_a_crash_names_its_case_and_the_kernels_own_frame(results):
    (failure,) = results["crashes"].failures
    assert failure.case == "float32: width 33"
    assert failure.inputs.startswith("x=float32[3, 33]")
    assert "in crashes" in failure.message


def test_a_hang_is_named_and_the_run_goes_on(add_backend):
    hangs = kc.Kernel("rms_norm", lambda x: time.sleep(600), name="hangs")
    add_backend("slow", hangs, kc.Kernel("rms_norm", sums_backwards))
    hung, other = check("slow", timeout=2, case="float32: width 7").results
    assert (hung.status, other.status) == ("failed", "passed")
    assert hung.failures[0].kind == "timeout"
    assert "no answer in 2 s" in hung.failures[0].message
    assert "timeout=2" in hung.failures[0].reproduce
