"""What conformance leaves out of attention's backward pass: layouts, padding, hidden values, threads and memory."""

import random
from math import inf, nan

import pytest
import torch

import kernel_core as kc
from kernel_core.testing import assert_near

from .test_attention import FLOATS, PATHS, generated_calls, laid_out, qkv


@pytest.fixture
def backend(native, variant):
    native("attention_backward")
    return f"cpu_simd/{variant}"


def gradients(backend, grad, of="qkv", **given):
    given |= {name: given[name].detach().requires_grad_() for name in of}
    return torch.autograd.grad(kc.ops.attention(**given, backend=backend), [given[name] for name in of], grad)


def inputs(*path, **options):
    given = dict(zip("qkv", qkv(*path, **options), strict=True))
    return given, torch.randn_like(given["q"])


def assert_generated_gradients_match(attention_backward, count):
    for seed, given in enumerate(generated_calls(count)):
        chance, mask = random.Random(seed), given["mask"]
        names = ["q", "k", "v", "mask"][: 3 + (mask is not None and mask.is_floating_point())]
        of = [name for name in names if chance.random() < 0.7] or names
        grad = torch.randn(*given["q"].shape[:3], given["v"].shape[3]).to(chance.choice(FLOATS))
        flags = {f"for_{name}": name in of for name in ("q", "k", "v", "mask")}
        found = attention_backward(laid_out(grad, chance.choice), **given, **flags)
        true = gradients("cpu_ref", grad.double(), of, **given | {name: given[name].double() for name in names})
        for each, expected in zip(found if len(of) > 1 else [found], true, strict=True):
            rounding = torch.finfo(each.dtype).eps * expected.abs()
            assert_near(each, expected, rounding + 2e-5 * (1 + expected.abs().max()))


def test_any_mask_band_and_layout_matches_the_reference(native):
    assert_generated_gradients_match(native("attention_backward"), 60)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_result_keeps_its_bits_and_only_the_inputs_are_kept(backend, dtype):
    given, kept = [each.to(dtype) for each in qkv(45, 3, 150)] + [torch.randn(150)], []
    plain = kc.ops.attention(*given, causal=True, backend=backend)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.data_ptr()), lambda _: None):
        out = kc.ops.attention(*[each.requires_grad_() for each in given], causal=True, backend=backend)
    assert torch.equal(out, plain)
    assert set(kept) == {each.data_ptr() for each in given}


@pytest.mark.parametrize("padding", [slice(100, None), slice(70), slice(20, 120), slice(None, None, 2), slice(None)])
def test_queries_without_a_gradient_do_not_count_whatever_they_hold(backend, padding):
    given, grad = inputs(150, 3, 150)
    given["mask"], grad[:, :, padding] = torch.randn(150, 150), 0
    expected = gradients("cpu_ref", grad, given, **given, causal=True)
    given["q"][:, :, padding] = nan
    torch.testing.assert_close(gradients(backend, grad, given, **given, causal=True), expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize(("poison", "softcap"), [(nan, None), (inf, None), (nan, 2.0)])
@pytest.mark.parametrize("path", PATHS, ids=str)
def test_what_is_hidden_from_all_reaches_no_gradient(backend, path, poison, softcap):
    """A key that no query sees, and a query that sees no key."""
    given, grad = inputs(*path)
    given["mask"] = torch.randn(*grad.shape[:3], path[2])
    given["mask"][..., 33] = given["mask"][:, 1, 0] = -inf
    clean = gradients(backend, grad, given, **given, softcap=softcap)
    given["k"][:, :, 33] = given["v"][:, :, 33] = given["q"][:, 1, 0] = grad[:, 1, 0] = poison
    torch.testing.assert_close(gradients(backend, grad, given, **given, softcap=softcap), clean, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["q", "k", "v", "grad"])
def test_a_nan_spreads_only_between_queries_and_the_keys_that_they_see(backend, name):
    given, grad = inputs(100, 1, 100)
    clean = gradients(backend, grad, **given, causal=True, window=10)
    dict(given, grad=grad)[name][:, :, 50, 3] = nan
    last = 59 if name in "kv" else 50
    spoilt = [range(50, last + 1), range(41, last + 1), range(0) if name == "v" else range(41, last + 1)]
    for each, places in zip(clean, spoilt, strict=True):
        each[:, :, list(places)] = nan
    found = gradients(backend, grad, **given, causal=True, window=10)
    torch.testing.assert_close(found, clean, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("mask", [None, (300,), (6, 200, 300)], ids=str)
def test_gradients_do_not_depend_on_the_number_of_threads(backend, mask):
    (given, grad), before, results = inputs(200, 3, 300), torch.get_num_threads(), []
    given |= dict(mask=torch.randn(mask)) if mask else {}
    grad[:, :, 60:130] = 0
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(gradients(backend, grad, given, **given, causal=True, window=170))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[1:], results[:-1], atol=0, rtol=0)


def test_the_gradient_of_a_sum_has_no_strides(backend):
    given, grad = inputs(19, 2, 40)
    ones = torch.ones(()).expand_as(grad)
    torch.testing.assert_close(gradients(backend, ones, **given), gradients("cpu_ref", ones, **given))


@pytest.mark.parametrize("empty", range(6), ids=["batch", "heads", "queries", "keys", "dim", "width"])
def test_empty_dimensions(backend, empty):
    batch, heads, queries, keys, dim, width = (size * (n != empty) for n, size in enumerate((1, 2, 40, 4, 8, 8)))
    shapes = dict(q=(queries, dim), k=(keys, dim), v=(keys, width), mask=(queries, keys), grad=(queries, width))
    given = {name: torch.randn(batch, heads, *shape) for name, shape in shapes.items()}
    grad = given.pop("grad")
    torch.testing.assert_close(gradients(backend, grad, given, **given), gradients("cpu_ref", grad, given, **given))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_length_squared(run_python):
    script = """
        import resource, torch, kernel_core as kc
        torch.set_num_threads(2)
        q, kv = (torch.ones(1, heads, 4096, 8, requires_grad=True) for heads in (4, 2))
        kc.ops.attention(q[:, :, :64], kv, kv, backend="cpu_simd").sum().backward()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        kc.ops.attention(q, kv, kv, torch.zeros(4096, requires_grad=True), backend="cpu_simd").sum().backward()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run_python(script)) < 24 * 1024  # KB; one head's scores would take 64 MB


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(grad=torch.ones(1, 4, 2, 32)), r"grad must have shape \[1, 4, 3, 32\]"),
        (dict(k=torch.ones(1, 2, 9, 31)), r"k must have shape \[1, 2, 9, 32\]"),
        (dict(for_mask=True), "mask must be a plain torch.Tensor"),
        (dict(for_mask=True, mask=torch.ones(9, dtype=torch.bool)), "mask must be float32"),
    ],
)
def test_called_directly_it_refuses_what_does_not_fit(native, change, message):
    given, grad = inputs(3, 2, 9)
    with pytest.raises((TypeError, ValueError), match=message):
        native("attention_backward")(**dict(given, grad=grad) | change)
