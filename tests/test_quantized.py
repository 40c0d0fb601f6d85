import copy
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import kernel_core as kc


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def peaks(matrix, group_size):
    return torch.cat([part.abs().amax(1, keepdim=True).expand_as(part) for part in matrix.split(group_size, 1)], 1)


# Half a step, with the step rounded to bfloat16.
BOUND = {8: 1.004 / 254, 4: 1.004 / 14}


@settings(max_examples=60)
@given(st.integers(1, 40), st.integers(1, 150), st.sampled_from([4, 8]), st.sampled_from([8, 24, 32, 128]))
def test_any_shape_is_within_half_a_step(outputs, inputs, bits, group_size):
    weight = normal(inputs, outputs).T ** 3
    restored = kc.quantize(weight, bits, group_size).dequantize()
    assert restored.shape == weight.shape
    assert ((restored - weight).abs() <= BOUND[bits] * peaks(weight, group_size)).all()


@pytest.mark.parametrize(("bits", "error"), [(8, 0.0056), (4, 0.086)])
def test_the_typical_error_holds_across_the_chunks_of_a_large_matrix(bits, error):
    weight = normal(300, 2000)
    assert (kc.quantize(weight, bits).dequantize() - weight).norm() / weight.norm() < error


@pytest.mark.parametrize("bits", [8, 4])
def test_the_bytes_are_the_documented_layout(bits):
    quantized = kc.quantize(normal(19, 43), bits, 16)
    codes, scales = (bytes(each.view(torch.uint8).flatten().tolist()) for each in (quantized.codes, quantized.scales))
    groups, per_word = 3, 32 // bits
    words = groups * 16 // per_word

    def value(output, column):
        (tile, row), (word, place) = divmod(output, 16), divmod(column, per_word)
        byte = codes[((tile * words + word) * 16 + row) * 4 + place % 4]
        code = byte if bits == 8 else byte >> 4 if place >= 4 else byte & 15
        at = 2 * ((tile * groups + column // 16) * 16 + row)
        return (code - 2 ** (bits - 1)) * struct.unpack("<f", b"\0\0" + scales[at : at + 2])[0]

    decoded = torch.tensor([[value(output, column) for column in range(48)] for output in range(32)])
    assert torch.equal(decoded, torch.nn.functional.pad(quantized.dequantize(), (0, 5, 0, 13)))
    assert quantized.nbytes == len(codes) + len(scales) == 32 * 48 * bits // 8 + 32 * groups * 2
    assert quantized.state_dict()["format"].tolist() == [1, bits, 16, 19, 43]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("magnitude", [0, 1e-44, 1e-39, 1e-35, 1e-20, 1e20, 1e37])
def test_extreme_magnitudes_keep_their_precision(bits, magnitude):
    weight = normal(16, 64) * magnitude
    error = (kc.quantize(weight, bits).dequantize(torch.float64) - weight).abs()
    assert (error <= BOUND[bits] * peaks(weight.double(), 32) + 1e-38).all()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_largest_values_of_a_dtype_stay_finite_in_it(bits, dtype):
    weight = (normal(64, 64).clamp(-1, 1) * torch.finfo(dtype).max).to(dtype)
    quantized = kc.quantize(weight, bits)
    assert quantized.dequantize(dtype).isfinite().all()
    assert ((quantized.dequantize(torch.float64) - weight).abs() <= 2 * BOUND[bits] * torch.finfo(dtype).max).all()


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 0)])
def test_empty_matrices(shape):
    assert kc.quantize(torch.ones(shape), 4).dequantize().shape == shape


def test_the_source_is_neither_changed_nor_tracked():
    weight = torch.nn.Parameter(normal(16, 32))
    assert not kc.quantize(weight, 4).dequantize().requires_grad
    assert torch.equal(weight, normal(16, 32))


@pytest.mark.parametrize("bits", [8, 4])
def test_round_trips(bits, tmp_path):
    quantized = kc.quantize(normal(19, 43), bits, 16)
    save_file(quantized.state_dict(), tmp_path / "w.safetensors")
    torch.save({"whole": quantized, "plain": quantized.state_dict()}, tmp_path / "w.pt")
    loaded = torch.load(tmp_path / "w.pt", weights_only=True)
    plain = map(kc.QuantizedWeight.from_state_dict, (load_file(tmp_path / "w.safetensors"), loaded["plain"]))
    x = normal(2, 43)
    for each in (*plain, loaded["whole"], copy.deepcopy(quantized), quantized.to("cpu")):
        assert torch.equal(kc.ops.quantized_linear(x, each), kc.ops.quantized_linear(x, quantized))
    assert quantized.to("meta").device.type == "meta"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(format=torch.tensor([2, 8])), "version 2, and this kernel-core reads version 1"),
        (dict(format=torch.tensor([1, 8, 32, 17, 32])), "'codes'"),
        (dict(format=torch.tensor([1, 4, 32, 16, 32])), "'codes'"),
        (dict(format=torch.tensor([1, 8, 32])), "'format'"),
        (dict(scales=torch.ones(1, 1, 16)), "'scales': got float32"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(change, message):
    with pytest.raises(kc.ArgumentError, match=message):
        kc.QuantizedWeight.from_state_dict(kc.quantize(normal(16, 32)).state_dict() | change)


def test_bad_input_is_named():
    good = torch.ones(2, 8)
    bad = dict(
        weight=[[1.0], good[0], good.int(), good / 0, good.double() * 1e300, good.to("meta"), good.to_sparse()],
        bits=[2, 8.0, "int8"],
        group_size=[0, 12, None],
    )
    for name, values in bad.items():
        for value in values:
            with pytest.raises(kc.ArgumentError, match=f"quantize: argument '{name}'"):
                kc.quantize(**dict(weight=good) | {name: value})
    with pytest.raises(kc.ArgumentError, match="'dtype'"):
        kc.quantize(good).dequantize(torch.int8)
    with pytest.raises(kc.ArgumentError, match="'device'"):
        kc.quantize(good).to(torch.float16)


def test_freed_storage_is_refused():
    weight = torch.ones(2, 8)
    quantized = kc.quantize(weight)
    for tensor in (weight, quantized.codes):
        tensor.untyped_storage().resize_(0)
    for use in (lambda: kc.quantize(weight), quantized.dequantize, quantized.state_dict, lambda: quantized.to("cpu")):
        with pytest.raises(kc.ArgumentError, match="storage"):
            use()
