"""What the op's samples leave out: each mask and layout on each of the kernel's paths, and hidden values."""

import random
from dataclasses import replace
from math import inf, nan

import pytest
import torch
from kernel_core_cpu_simd._torch_routes import TORCH_ROUTES

import kernel_core as kc
from kernel_core.testing import assert_matches

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
# (queries, heads per key head, keys): a few rows, several panels, and each with the keys cut into parts.
PATHS = [(1, 3, 70), (2, 4, 400), (45, 3, 150), (19, 2, 1100)]


def laid_out(values, pick):
    """The same values with the dimensions in any order in memory, and perhaps with gaps."""
    order = pick([(0, 1, 2, 3), (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2), (3, 2, 1, 0)])
    *outer, last = [values.shape[dim] for dim in order]
    step, padding = pick([(1, 0), (1, 0), (1, 3), (2, 0)])
    memory = values.new_ones(*outer, last * step + padding)[..., padding::step]
    return memory.permute(order).copy_(values)


def mask_for(shape, pick):
    shape = [pick([size, size, 1]) for size in shape]
    first, last = sorted(pick(range(shape[3] + 1)) for _ in "ab")
    keys = torch.arange(shape[3])
    seen = pick([torch.rand(shape) < 0.7, torch.rand(shape) < 0.02, ((keys >= first) & (keys <= last)).expand(shape)])
    biases = pick([torch.zeros, torch.randn])(shape).masked_fill(~seen, -inf)
    return laid_out(pick([seen, biases.to(pick(FLOATS))]), pick)


def generated_calls(count):
    for seed in range(count):
        torch.manual_seed(seed)
        pick = random.Random(seed).choice
        queries, group, keys = (pick([most, pick(range(1, most + 1))]) for most in pick([*PATHS, (140, 1, 140)]))
        batch, key_heads, dtype = pick([1, 2]), pick([1, 2]), pick(FLOATS)
        dim = pick([5, 16, 24, 32, 64])
        sizes = dict(q=(key_heads * group, queries, dim), k=(key_heads, keys, dim))
        sizes["v"] = key_heads, keys, pick([dim, dim, 3, 112])
        yield {name: laid_out(torch.randn(batch, *size).to(dtype), pick) for name, size in sizes.items()} | dict(
            mask=pick([None, *[mask_for((batch, key_heads * group, queries, keys), pick)] * 2]),
            causal=pick([False, True]),
            scale=pick([None, None, -0.5, 3.0]),
            window=pick([None, None, pick(range(1, keys + 9))]),
            softcap=pick([None, None, None, 1.5]),
        )


def assert_generated_calls_match(attention, count):
    for kwargs in generated_calls(count):
        assert_matches("attention", attention(**kwargs), **kwargs)


def qkv(queries, group, keys, dim=32):
    torch.manual_seed(0)
    return torch.randn(1, 2 * group, queries, dim), *torch.randn(2, 1, 2, keys, dim)


def test_any_mask_band_and_layout_matches_the_reference(native):
    assert_generated_calls_match(native("attention"), 150)


@pytest.mark.parametrize("poison", [nan, inf])
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("path", PATHS, ids=str)
def test_a_key_spoils_only_the_rows_that_see_it(native, path, additive, poison):
    q, k, v = qkv(*path)
    seen = torch.rand(*q.shape[:3], k.shape[2]) < 0.5
    mask = torch.where(seen, 0.5, -inf) if additive else seen
    clean = native("attention")(q, k, v, mask)
    k[:, :, 33], v[:, :, 33] = nan, poison
    out = native("attention")(q, k, v, mask)
    assert out[seen[..., 33]].isnan().all()
    torch.testing.assert_close(out[~seen[..., 33]], clean[~seen[..., 33]])


@pytest.mark.parametrize("path", PATHS[1:], ids=str)
def test_a_later_value_does_not_reach_earlier_queries(native, path):
    q, k, v = qkv(*path)
    clean = native("attention")(q, k, v, causal=True)
    v[:, :, -1, 0] = nan
    clean[:, :, -1, 0] = nan
    torch.testing.assert_close(native("attention")(q, k, v, causal=True), clean, equal_nan=True)


@pytest.mark.parametrize("path", PATHS, ids=str)
def test_the_lowest_finite_bias_is_not_a_mask(native, path):
    """Transformers fills its additive masks with it, and a row of nothing else attends evenly."""
    q, k, v = qkv(*path)
    out = native("attention")(q, k, v, torch.tensor([torch.finfo(torch.float32).min]))
    torch.testing.assert_close(out, v.mean(2, keepdim=True).repeat_interleave(path[1], 1).expand_as(out))


@pytest.mark.parametrize("path", PATHS, ids=str)
def test_results_do_not_depend_on_the_number_of_threads(native, path):
    given, before, results = qkv(*path, dim=128), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(native("attention")(*given, causal=True))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_weights_are_accurate_over_their_whole_range(native):
    """Against a key that scores 0, one that scores s has e^s times its weight."""
    scores, identity = -torch.linspace(0, 60, 4001), torch.eye(2)[None, None]
    out = native("attention")(scores.view(1, 1, -1, 1), identity[..., 1:], identity, scale=1.0)[0, 0].double()
    error = (out[:, 1] / out[:, 0] / scores.double().exp() - 1).abs()
    assert (error < 4e-7 + 1.2e-7 * scores.abs()).all()


@pytest.mark.parametrize("options", [dict(softcap=1e300), dict(softcap=1e-300), dict(window=2**70), dict(scale=0.0)])
def test_extreme_options(native, options):
    q, k, v = qkv(3, 2, 9)
    flat = options.get("softcap") == 1e-300 or "scale" in options
    assert_matches("attention", native("attention")(q, k, v, **options), q * (not flat), k, v)


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4, 8, 8), (1, 0, 3, 4, 8, 8), (1, 2, 40, 0, 8, 8), (1, 2, 40, 4, 0, 8)])
def test_empty_dimensions(native, sizes):
    batch, heads, queries, keys, dim, width = sizes
    q, k, v = (torch.randn(batch, heads, *each) for each in [(queries, dim), (keys, dim), (keys, width)])
    assert_matches("attention", native("attention")(q, k, v), q, k, v)


def test_memory_does_not_grow_with_heads_times_length_squared(run_python):
    script = """
        import resource, torch, kernel_core as kc
        q, kv, mask = torch.ones(1, 8, 4096, 8), torch.ones(1, 2, 4096, 8), torch.ones(4096, 4096, dtype=torch.bool)
        kc.ops.attention(q[:, :, :64], kv, kv, backend="cpu_simd")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        kc.ops.attention(q, kv, kv, mask, causal=True, backend="cpu_simd")
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """
    assert int(run_python(script)) < 16 * 1024  # KB; one head's scores would take 64 MB


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(q=torch.ones(2, 3, 32)), "q must have at least 4 dimensions"),
        (dict(q=torch.ones(1, 3, 3, 32)), "a divisor of the 3 heads of q, got 2"),
        (dict(k=torch.ones(1, 2, 9, 31)), r"k must have shape \[1, 2, 9, 32\]"),
        (dict(v=torch.ones(1, 2, 8, 32)), r"v must have shape \[1, 2, 9, 32\]"),
        (dict(v=torch.ones(1, 2, 9, 32).half()), "v must be float32"),
        (dict(mask=torch.ones(3, 8)), r"mask must broadcast to \[1, 4, 3, 9\]"),
        (dict(window=0), "window must be at least 1"),
        (dict(softcap=nan), "softcap must be finite and positive"),
    ],
)
def test_called_directly_it_refuses_what_does_not_fit(native, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        native("attention")(**dict(zip("qkv", qkv(3, 2, 9), strict=True)) | change)


@pytest.mark.parametrize(
    ("path", "options", "by_torch"),
    [
        ((70, 3, 70), dict(causal=True), True),
        ((64, 1, 130), dict(scale=0.5), True),
        ((1, 3, 130), {}, False),
        ((64, 1, 130), dict(causal=True), False),
        ((70, 3, 70), dict(causal=True, scale=-1.0), False),
        ((70, 3, 70), dict(window=9), False),
        ((70, 3, 70), dict(mask=torch.arange(70) < 9), False),
    ],
)
def test_torch_gets_plain_bfloat16_prefill_on_a_cpu_with_matrix_units(path, options, by_torch):
    q, k, v = (each.bfloat16().transpose(1, 2).contiguous().transpose(1, 2) for each in qkv(*path))
    for features in (set(), {"amx_bf16"}):
        why = kc.explain("attention", q, k, v, **options, assume=kc.Device("cpu", features=features))
        assert why.chosen.name == ("torch" if by_torch and features else "portable")
    with kc.use(kernels=[replace(each, features=()) for each in TORCH_ROUTES["attention"]]):
        assert_matches("attention", kc.ops.attention(q, k, v, **options), q, k, v, **options)


@pytest.mark.parametrize("name", "qkv")
@pytest.mark.parametrize("value", [nan, inf])
def test_the_torch_route_neither_hides_nor_spreads_a_value_that_is_not_finite(name, value):
    given = {key: each.bfloat16() for key, each in zip("qkv", qkv(70, 1, 70), strict=True)}
    given["q"][..., 3] = given["k"][..., 3] = 1
    given[name][0, 0, 50, 3] = value
    with kc.use(kernels=[replace(each, features=()) for each in TORCH_ROUTES["attention"]]):
        assert kc.explain("attention", **given, causal=True).chosen.name == "torch"
        spoilt = kc.ops.attention(**given, causal=True).isfinite().logical_not().any(-1)
    assert spoilt[0, 0].nonzero().flatten().tolist() == ([50] if name == "q" else list(range(50, 70)))
