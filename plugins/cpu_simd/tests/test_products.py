"""linear, quantized_linear and quantized_matmul: each loop at its edges, exact integer sums, and malformed weights."""

import copy
import random
from math import inf

import pytest
import torch

import kernel_core as kc
from kernel_core.testing import assert_matches

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
ROWS = [*range(1, 20), 131]  # every size of register tile, both sides of each change of loop, and two blocks of rows
INPUTS = [1, 8, 31, 100, 256, 257, 600, 1100]
OUTPUTS = [1, 16, 19, 32, 45, 150]


def shapes(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    return [(rows, pick(INPUTS), pick(OUTPUTS), pick) for rows in ROWS for _ in range(2)]


def laid_out(matrix, layout):
    if layout == "transposed":
        return matrix.T.contiguous().T
    return matrix.repeat_interleave(2, 1)[:, ::2] if layout == "stepped" else matrix


def check(op, fn, *args, **kwargs):
    assert_matches(op, fn(*args, **kwargs), *args, **kwargs)


@pytest.mark.parametrize("layout", ["dense", "transposed", "stepped"])
def test_linear_at_every_tile_size(native, layout):
    for rows, inputs, outputs, pick in shapes(len(layout)):
        x, bias = torch.randn(rows, inputs).to(pick(FLOATS)), torch.randn(outputs).to(pick(FLOATS))
        weight = laid_out((torch.randn(outputs, inputs) / 8).to(pick(FLOATS)), layout)
        check("linear", native("linear"), x, weight, pick([bias, None]))


@pytest.mark.parametrize("quantize_input", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_linear_at_every_tile_and_group_size(native, bits, quantize_input):
    for rows, inputs, outputs, pick in shapes(bits + quantize_input):
        x = laid_out(torch.randn(rows, inputs).to(pick(FLOATS)), pick(["dense", "transposed"]))
        weight = kc.quantize(torch.randn(outputs, inputs) / 8, bits, pick([8, 16, 24, 32, 32, 48, 96, 1024]))
        bias = pick([torch.randn(outputs), None])
        check("quantized_linear", native("quantized_linear"), x, weight, bias, quantize_input=quantize_input)


@pytest.mark.parametrize("layout", ["dense", "transposed", "stepped"])
def test_quantized_matmul_at_every_tile_size(native, layout):
    fn = native("quantized_matmul")
    for rows, inputs, outputs, pick in shapes(len(layout)):
        a = torch.randint(-128, 128, (rows, inputs), dtype=torch.int8)
        b = laid_out(torch.randint(-128, 128, (inputs, outputs), dtype=torch.int8), layout)
        assert torch.equal(fn(a, b), (a.double() @ b.double()).float())
        parameters = dict(a_scale=torch.rand(rows, 1), a_zero=a[:, :1], b_scale=torch.rand(outputs), b_zero=b[0])
        check("quantized_matmul", fn, pick([a, torch.randn(rows, inputs).to(pick(FLOATS))]), b, **parameters)


def test_a_long_input_is_taken_in_several_passes(native):
    x, weight, bias = torch.randn(530, 4100), torch.randn(3, 4100) / 64, torch.randn(3)
    check("linear", native("linear"), x, weight, bias)
    check("quantized_linear", native("quantized_linear"), x, kc.quantize(weight), bias, quantize_input=True)
    b, column = torch.randint(-128, 128, (4100, 3), dtype=torch.int8), torch.randn(530, 1)
    for a in (x, (x * 20).to(torch.int8)):
        check("quantized_matmul", native("quantized_matmul"), a, b, a_scale=column, a_zero=column)


def test_more_outputs_than_one_block_of_sums(native):
    x, weight = torch.randn(1, 40), torch.randn(9001, 40)
    check("linear", native("linear"), x, weight.T.contiguous().T)
    check("quantized_linear", native("quantized_linear"), x, kc.quantize(weight), quantize_input=True)
    check("quantized_matmul", native("quantized_matmul"), x.to(torch.int8), weight.to(torch.int8).T.contiguous())


@pytest.mark.parametrize("rows", [1, 4, 9])
@pytest.mark.parametrize("bits", [8, 4])
def test_extreme_codes_and_levels_are_summed_exactly(native, bits, rows):
    torch.manual_seed(0)
    codes = torch.randint(0, 2, (1, 4 * bits, 16, 4), dtype=torch.uint8) * 255
    codes[:, :, 0], codes[:, :, 1] = 0, 255
    weight = kc.QuantizedWeight(codes, torch.ones(1, 4, 16, dtype=torch.bfloat16), (16, 128), bits, 32)
    for signs in (torch.ones(rows, 128), -torch.ones(rows, 128), torch.randn(rows, 128).sign()):
        result = native("quantized_linear")(127 * signs, weight, quantize_input=True)
        assert torch.equal(result, 127 * signs @ weight.dequantize().T)


@pytest.mark.parametrize("rows", [1, 3, 9])
@pytest.mark.parametrize("transposed", [False, True])
def test_int8_extremes_are_exact_for_few_rows_and_many(native, rows, transposed):
    b = torch.tensor([-128, 127, 0], dtype=torch.int8).repeat(600_001 if rows == 1 else 1000, 1)
    b = b.T.contiguous().T if transposed else b
    for level in (-128, 127):
        a = torch.full((rows, len(b)), level, dtype=torch.int8)
        assert torch.equal(native("quantized_matmul")(a, b), (a.double() @ b.double()).float())


@pytest.mark.parametrize("quantize_input", [False, True])
@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_inputs_and_weights_far_from_one(native, size, rows, quantize_input):
    torch.manual_seed(0)
    for bits in (8, 4):
        x, weight = torch.randn(rows, 64) * size, kc.quantize(torch.randn(20, 64) / size, bits)
        check("quantized_linear", native("quantized_linear"), x, weight, quantize_input=quantize_input)


@pytest.mark.parametrize("rows", [2, 20])
def test_an_infinite_input_spoils_only_its_row(native, rows):
    fn, x, weight = native("quantized_linear"), torch.randn(rows, 64), kc.quantize(torch.randn(20, 64))
    x[0, 40] = inf
    check("quantized_linear", fn, x, weight)
    rounded = fn(x, weight, quantize_input=True)
    assert not rounded[0].isfinite().any()
    assert_matches("quantized_linear", rounded[1:], x[1:], weight, quantize_input=True)


def test_an_infinite_floating_a_gives_the_definitions_values(native):
    a, b = torch.tensor([[inf, 1.0], [2.0, 3.0]]), torch.tensor([[1, 2, 3], [4, 5, 6]], dtype=torch.int8)
    check("quantized_matmul", native("quantized_matmul"), a, b, b_zero=torch.tensor(2))


def malformed_fields(good):
    freed = good.codes.clone()
    freed.untyped_storage().resize_(good.codes.nbytes - 1)
    spread = torch.cat([good.codes, good.codes], -1)[..., ::2]
    return {
        "codes": [None, good.codes[:1], good.codes.char(), good.codes.to("meta"), good.codes.flatten(), freed, spread],
        "scales": [[1.0], good.scales[:, :1], good.scales.float(), good.scales[:1].expand_as(good.scales)],
        "shape": [(33, 64), (20, 65), (20, 63), (-1, 64), (20, 2**62), (2**70, 64), (20,), [20, 64], (20.0, 64)],
        "bits": [4, 0, 16, 2**62, "8"],
        "group_size": [0, 12, 64, -32, 2**62, None],
        "version": [2, None],
    }


def test_a_malformed_quantized_weight_is_refused(native):
    fn, x, good = native("quantized_linear"), torch.ones(3, 64), kc.quantize(torch.randn(20, 64))
    for field, values in malformed_fields(good).items():
        for value in [*values, ...]:
            weight = copy.copy(good)
            vars(weight).pop(field) if value is ... else vars(weight).update({field: value})
            with pytest.raises((TypeError, ValueError), match=r"^quantized_linear: weight"):
                fn(x, weight)
    with pytest.raises(TypeError, match=r"weight must be a kernel_core\.QuantizedWeight, got Tensor"):
        fn(x, good.dequantize())


@pytest.mark.parametrize("op", ["linear", "quantized_linear"])
def test_shapes_that_do_not_match_are_refused(native, op):
    x, weight = torch.ones(3, 64), torch.ones(20, 64) if op == "linear" else kc.quantize(torch.ones(20, 64))
    for arguments, message in [
        ((x[:, :63], weight), r"weight must have shape \[20, 63\], got \[20, 64\]"),
        ((x[0, 0], weight), "x must have at least 1"),
        ((x, weight, torch.ones(19)), r"bias must have shape \[20\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            native(op)(*arguments)


AVX2 = {"avx2", "fma3", "f16c"}


@pytest.mark.parametrize(
    ("vendor", "features", "dtypes", "rows", "by_torch"),
    [
        ("intel", AVX2, [torch.float32] * 2, 16, False),
        ("intel", AVX2, [torch.float32] * 2, 17, True),
        ("amd", AVX2, [torch.float32] * 2, 256, False),
        ("amd", AVX2, [torch.float32] * 2, 257, True),
        ("intel", AVX2, [torch.float32, torch.bfloat16], 500, False),
        ("intel", AVX2, [torch.bfloat16] * 2, 500, False),
        ("intel", AVX2 | {"amx_bf16"}, [torch.bfloat16] * 2, 500, True),
        ("intel", AVX2 | {"amx_bf16"}, [torch.float16] * 2, 500, False),
    ],
)
def test_torch_is_chosen_on_purpose_where_it_is_faster(vendor, features, dtypes, rows, by_torch):
    x, weight = torch.ones(rows, 136, dtype=dtypes[0]), torch.ones(129, 136, dtype=dtypes[1])
    why = kc.explain("linear", x, weight, assume=kc.Device("cpu", vendor=vendor, arch="x86_64", features=features))
    assert why.chosen.backend == "cpu_simd"
    assert (why.chosen.name == "torch") == by_torch
    assert not by_torch or "faster for many rows" in str(why)


@pytest.mark.parametrize(
    ("vendor", "features", "dtype", "learns", "by_torch"),
    [
        ("intel", AVX2, torch.float32, False, False),
        ("intel", AVX2, torch.float32, True, True),
        ("amd", AVX2, torch.float32, True, False),
        ("intel", AVX2 | {"amx_bf16"}, torch.bfloat16, False, True),
    ],
)
def test_training_goes_to_torch_only_where_it_is_faster(vendor, features, dtype, learns, by_torch):
    x = torch.ones(500, 136, dtype=dtype, requires_grad=True)
    weight = torch.ones(129, 136, dtype=dtype, requires_grad=learns)
    why = kc.explain("linear", x, weight, assume=kc.Device("cpu", vendor=vendor, arch="x86_64", features=features))
    assert why.chosen.id == ("cpu_simd/torch" if by_torch else "cpu_simd/avx2")


def test_the_torch_route_is_no_fallback():
    x, weight = torch.randn(300, 136), torch.randn(129, 136)
    with kc.use(strict=True), kc.trace() as trace:
        assert torch.equal(kc.ops.linear(x, weight), torch.nn.functional.linear(x, weight))
    assert [(record.backend, record.name) for record in trace.records] == [("cpu_simd", "torch")]
