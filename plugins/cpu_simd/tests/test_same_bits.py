"""A row, or a query, gets the same bits whatever else is in the call."""

import random
from math import inf, nan

import pytest
import torch

import kernel_core as kc

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _seeded_and_threads_restored():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def assert_same_bits(actual, expected, case):
    assert actual.isfinite().all(), case
    assert torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8)), case


def sequences(count):
    """One sequence's q, k and v, the options, and the chooser. Long ones have several runs of weights."""
    for seed in range(count):
        torch.manual_seed(seed)
        pick = random.Random(seed).choice
        length = pick([pick(range(1, 40)), pick(range(40, 300)), pick(range(1030, 1300)) if seed % 4 == 0 else 70])
        key_heads, group, dtype = pick([1, 2, 3]), pick([1, 2, 3, 4]), pick([torch.float32, *FLOATS])
        dim = pick([5, 16, 20, 64] if length > 1000 else [5, 16, 20, 64, 128])
        q, k = torch.randn(1, key_heads * group, length, dim), torch.randn(1, key_heads, length, dim)
        v = torch.randn(1, key_heads, length, pick([dim, dim, 72]))
        # At the large scale, many weights are zero.
        options = dict(scale=pick([None, None, 4.0]), softcap=pick([None, None, None, 30.0]))
        yield [each.to(dtype) for each in (q, k, v)], options, pick


def among_others(tensor, places, length, fill=None):
    """As the second of two samples, at `places` of `length`, in a longer buffer."""
    buffer = torch.randn(2, tensor.shape[1], length + 5, tensor.shape[3]).to(tensor.dtype)
    if fill is not None:
        buffer[1] = fill
    buffer[1, :, places] = tensor[0]
    return buffer[:, :, :length]


def spelled(seen, pick):
    hidden = pick([None, None, -inf, torch.finfo(torch.float32).min])
    return seen if hidden is None else torch.zeros(seen.shape).masked_fill(~seen, hidden)


def test_a_query_is_the_same_in_a_prompt_and_after_any_cache(native):
    attention = native("attention")
    for seed, ((q, k, v), options, pick) in enumerate(sequences(60)):
        length = q.shape[2]
        window = pick([None, None, pick(range(1, length + 1)), max(1, length - 9)])
        torch.set_num_threads(1)
        whole = attention(q, k, v, causal=True, window=window, **options)
        for queries in (1, 1, 2, 5, 19):
            torch.set_num_threads(pick([1, 2, 5]))
            end = pick([length, pick(range(1, length + 1))])
            first = max(0, end - queries)
            kept = pick([0, max(0, first - window + 1)]) if window else 0  # a sliding cache drops the others
            given = q[:, :, first:end], k[:, :, kept:end], v[:, :, kept:end]
            step = attention(*given, causal=first + 1 < end or pick([True, False]), window=window, **options)
            assert_same_bits(step, whole[:, :, first:end], (seed, queries))


@pytest.mark.parametrize("causal", [True, False])
def test_a_query_is_the_same_whatever_hidden_keys_lie_around_and_among_its_own(native, causal):
    attention = native("attention")
    for seed, ((q, k, v), options, pick) in enumerate(sequences(40)):
        length = q.shape[2]
        torch.set_num_threads(1)
        alone = attention(q, k, v, causal=causal, **options)
        before, gap, after = (pick([0, pick(range(1, 9)), pick(range(150))]) for _ in range(3))
        places = torch.arange(length) + before + gap * (torch.arange(length) >= pick(range(length)))
        total = before + length + gap + after
        seen = torch.ones(2, 1, 1, total, dtype=torch.bool)
        seen[1, 0, 0] = torch.isin(torch.arange(total), places)
        by_flag = causal and pick([True, False])
        if causal and not by_flag:
            seen = seen & torch.ones(total, total, dtype=torch.bool).tril()
        mask = spelled(seen, pick)
        fill = pick([None, None, nan]) if mask.dtype == torch.bool and length < 300 else None
        padded = among_others(q, places, total), *(among_others(each, places, total, fill) for each in (k, v))
        torch.set_num_threads(pick([1, 2, 5]))
        assert_same_bits(attention(*padded, mask, causal=by_flag, **options)[1:, :, places], alone, seed)
        last = places[-1].item()
        mask = mask.expand(2, 1, total, total)[:, :, last : last + 1]
        step = attention(padded[0][:, :, last : last + 1], *padded[1:], mask, **options)
        assert_same_bits(step[1:], alone[:, :, -1:], seed)


def test_the_error_of_attention_does_not_grow_with_the_keys(native):
    """Equal terms round the same way each time: one chain over these keys would be off by 1e-3."""
    q, k, v = torch.zeros(1, 1, 1, 8), torch.zeros(1, 1, 100_000, 8), torch.full((1, 1, 100_000, 8), 0.1)
    torch.testing.assert_close(native("attention")(q, k, v), v[:, :, :1], rtol=2e-5, atol=0)


def assert_rows_stand_alone(function, *rows, case=None):
    """`function` takes tensors with as many rows, and gives one or several."""

    def joined(first, count):
        result = function(*(each[first : first + count] for each in rows))
        return torch.cat(result, -1) if isinstance(result, tuple) else result

    torch.set_num_threads(2)
    whole = joined(0, len(rows[0]))
    for first, count in [(0, 1), (7, 1), (1, 2), (3, 3), (2, 4), (5, 5), (1, 9), (9, 13), (4, 17), (3, 50)]:
        torch.set_num_threads(1 + count % 2)
        assert_same_bits(joined(first, count), whole[first : first + count], (case, count))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_rows_of_a_dense_product(native, dtype, transposed):
    for outputs, inputs in [(8, 576), (100, 8), (37, 13), (50, 64), (21, 67), (35, 300), (19, 1411)]:
        weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs)
        weight = weight.T.contiguous().T if transposed else weight
        linear = lambda x: native("linear")(x, weight, bias)  # noqa: B023, E731
        assert_rows_stand_alone(linear, torch.randn(140, inputs), case=(outputs, inputs))


@pytest.mark.parametrize(("bits", "group"), [(8, 32), (4, 32), (8, 128), (4, 24), (8, 16)])
def test_rows_of_a_rounded_product(native, variant, bits, group):
    if variant == "portable":
        pytest.skip("portable never rounds")
    for outputs, inputs in [(40, 96), (70, 1536), (17, 2100)]:
        weight = kc.quantize(torch.randn(outputs, inputs), bits, group)
        linear = lambda x: native("quantized_linear")(x, weight, quantize_input=True)  # noqa: B023, E731
        assert_rows_stand_alone(linear, torch.randn(140, inputs), case=(outputs, inputs))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("width", [6, 70, 576, 4102])
@pytest.mark.parametrize("op", ["rms_norm", "add_rms_norm", "layer_norm", "gated_activation", "rope", "softmax"])
def test_rows_of_a_row_wise_op(native, op, width, dtype):
    """At these widths rows start at any alignment, and a flat loop's tail falls on other elements."""
    kernel, gain = native(op), torch.randn(width).to(dtype)
    calls = {
        "rms_norm": [lambda x, _: kernel(x, gain)],
        "add_rms_norm": [lambda x, y: torch.cat(kernel(x, y, gain), -1)],
        "layer_norm": [lambda x, _: kernel(x, gain, gain)],
        "gated_activation": [lambda x, y, kind=kind: kernel(x, y, kind) for kind in ("silu", "gelu", "gelu_tanh")],
        "rope": [lambda x, y, way=way: kernel(x, *y.chunk(2, -1), interleaved=way) for way in (False, True)],
        "softmax": [lambda x, _: kernel(x)],
    }
    x, y = (torch.randn(2, 60, width) * 3).to(dtype)
    for call in calls[op]:
        assert_rows_stand_alone(call, x, y)
        assert_same_bits(call(x.T.contiguous().T, y), call(x, y), "strided")


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("op", ["mlp_block", "norm_linear", "norm_qkv", "linear_add", "low_rank_add"])
def test_rows_of_a_fused_op(native, op, bits, dtype):
    kernel, gain, rounded = native(op), torch.randn(96), dict(quantize_input=True)
    wide, other, back = (kc.quantize(torch.randn(shape) / 9, bits) for shape in [(1100, 96), (1100, 96), (96, 1100)])
    down, up = torch.randn(8, 1100).to(dtype), torch.randn(96, 8).to(dtype)
    call = {
        "mlp_block": lambda x, _: kernel(x, gain, wide, other, back, **rounded),
        "norm_linear": lambda x, _: kernel(x, wide, norm="layer", activation="gelu", gate_weight=other, **rounded),
        "norm_qkv": lambda x, _: kernel(x, wide, other, wide, norm_weight=gain, **rounded),
        "linear_add": lambda x, inner: kernel(inner, back, x, gain, **rounded),
        "low_rank_add": lambda x, inner: kernel(inner, down, up, x, 0.5),
    }[op]
    assert_rows_stand_alone(call, torch.randn(140, 96).to(dtype), torch.randn(140, 1100).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("head_norms", [False, True])
def test_attention_is_the_same_however_it_is_fused(native, dtype, head_norms):
    x, gain, bias, norm = (torch.randn(shape).to(dtype) for shape in [(2, 19, 96), (96,), (96,), (24,)])
    weights = [kc.quantize(torch.randn(96, 96) / 9) for _ in "qkvo"]
    (cos, sin), rounded = torch.randn(2, 1, 19, 12).to(dtype), dict(quantize_input=True)
    norms = dict(q_norm=norm, k_norm=norm) if head_norms else {}
    cache = torch.zeros(2, 2, 4, 19, 24, dtype=dtype)
    block = native("attention_block")(x, gain, *weights, cos, sin, *cache, q_bias=bias, o_bias=bias, **norms, **rounded)

    projected = native("norm_qkv")(x, *weights[:3], bias, norm_weight=gain, **rounded)
    q, k, v = (each.unflatten(-1, (4, 24)).transpose(1, 2) for each in projected)
    cached = native("cached_attention")(q, k, v, *cache, cos, sin, causal=True, **norms)
    q, k = (native("rope")(native("rms_norm")(each, norm) if head_norms else each, cos, sin) for each in (q, k))
    assert_same_bits(native("attention")(q, k, v, causal=True).transpose(1, 2).flatten(2), cached, "cached_attention")
    assert_same_bits(native("linear_add")(cached, weights[3], x, bias, **rounded), block, "attention_block")


@pytest.mark.parametrize("shape", [(8, 2048), (2048, 64), (128, 2048)], ids=str)
def test_adapters_and_routers_never_go_to_torch(shape):
    x = torch.ones(300, 2048)
    assert kc.explain("linear", x, torch.ones(129, 2048)).chosen.id == "cpu_simd/torch"
    chosen = kc.explain("linear", x[:, : shape[1]], torch.ones(shape)).chosen
    assert (chosen.backend, chosen.name == "torch") == ("cpu_simd", False)
