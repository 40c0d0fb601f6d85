import re
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernel_core as kc
from kernel_core import QuantizedSpec, TensorSpec
from kernel_core._cli.notation import parse_call
from kernel_core._cli.workloads import random_arguments
from kernel_core._selection.process import find_op


def parsed(line, **options):
    op, *words = line.split()
    return parse_call(find_op(op), words, **options)


@pytest.mark.parametrize(
    ("text", "spec"),
    [
        ("512x4096", TensorSpec((512, 4096))),
        ("[512,4096]:torch.half", TensorSpec((512, 4096), dtype=torch.float16)),
        ("(7,):BF16", TensorSpec((7,), dtype=torch.bfloat16)),
        ("scalar", TensorSpec(())),
        ("0x8", TensorSpec((0, 8))),
        ("2x3x5:T", TensorSpec((2, 3, 5), torch.empty(2, 5, 3).mT.stride())),
        ("6x4:strides=0x1:align=8", TensorSpec((6, 4), (0, 1), alignment=8)),
        ("4:cuda:1:grad:fp64", TensorSpec((4,), dtype=torch.float64, device="cuda:1", requires_grad=True)),
        ("4:pinned", TensorSpec((4,), pinned=True)),
    ],
)
def test_forms_of_a_tensor(text, spec):
    assert parsed(f"softmax {text}") == {"x": spec}


def test_what_is_left_out_follows_the_rest_of_the_call():
    assert parsed("rms_norm 4x8 8:bf16:cuda")["x"] == TensorSpec((4, 8), dtype=torch.bfloat16, device="cuda")
    assert parsed("rms_norm 4x8 8:bf16", dtype=torch.float16)["x"].dtype == torch.float16
    assert parsed("cross_entropy 4x8:f16 4")["target"].dtype == torch.int64
    assert parsed("quantized_matmul 4x8:i8 8x2 a_scale=4x1")["a_scale"].dtype == torch.float32
    assert parsed("quantized_linear 8 4x8:int4:group=64")["weight"] == QuantizedSpec((4, 8), 4, 64)
    block = parsed("mlp_block 8 8 4x8:int4 4x8:group=64 8x4")
    assert [block[f"{each}_weight"] for each in ("gate", "up", "down")] == [
        QuantizedSpec((4, 8), 4, 32),
        QuantizedSpec((4, 8), 8, 64),
        TensorSpec((8, 4)),
    ]


def test_plain_values_are_read_by_their_parameter():
    assert parsed("cross_entropy 4x8 4 reduction=none ignore_index=-1").items() >= {
        ("reduction", "none"),
        ("ignore_index", -1),
    }
    assert parsed("attention 1 1 1 None causal=False").items() >= {("mask", None), ("causal", False)}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("softmax 4xx8", "softmax: argument 'x': got '4xx8', expected a shape"),
        ("softmax 4x-8", "expected a shape"),
        ("softmax 4x8:bf61", "Did you mean 'bf16'"),
        ("softmax 4x8:f16:f32", "its dtype only once"),
        ("softmax 4:T", "two dimensions or more"),
        ("softmax 4x8:strides=1", "argument 'x': its 'strides'"),
        ("softmax 4:align=2", "a multiple of 4"),
        ("softmax 4 dim=1.5", "expected an integer"),
        ("softmax 4 dim=0 dim=0", "given twice"),
        ("softmax 4 dmi=0", "Did you mean 'dim'"),
        ("softmax 4 0 0", "got 3 positional arguments"),
        ("softmax 4 backend=cpu", "the option --backend cpu"),
        ("cross_entropy 4x8 4:grad", "only on a floating tensor"),
        ("quantized_linear 8 4x8:bf16", "int8, int4, group=N"),
        ("quantized_linear 8 4x8:group=3", "a multiple of 8"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(kc.ArgumentError, match=re.escape(message)):
        parsed(line)


PIECES = ["4", "0", "x", ":", ",", "=", "-", "T", "bf16", "cuda", "int4", "strides=", "align=", "group=", "none", "²"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=7).map("".join), min_size=2, max_size=2))
def test_any_text_is_read_or_refused_cleanly(words):
    with suppress(kc.ArgumentError):
        assert list(parse_call(find_op("quantized_linear"), words)) == ["x", "weight"]


@pytest.mark.parametrize("text", ["3x5:T:bf16:align=2", "6x4:strides=0x2:grad", "0x4", "2x4:f64:align=16"])
def test_random_data_has_the_layout_that_was_typed(text):
    specs = parsed(f"softmax {text}")
    assert kc.explain("softmax", **random_arguments(find_op("softmax"), specs)).call["x"] == specs["x"]
