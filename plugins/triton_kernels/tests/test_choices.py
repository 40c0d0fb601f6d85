"""Which kernel each GPU would get. No Triton and no GPU take part."""

import pytest
import torch
from gpu_check import cards, models

import kernel_core as kc

ASSUMED = [f"{cards.backend_of(arch)}:{arch}" for arch in cards.PROCESSORS]


def chosen(op, assume="cuda:sm_90", **specs):
    return kc.explain(op, assume=assume, **specs).chosen.id


def spec(*shape, dtype=torch.bfloat16, **options):
    return kc.TensorSpec(shape, dtype=dtype, **options)


def attention(queries, keys, dim=128, **options):
    cache = spec(1, 8, keys, dim)
    return chosen("attention", **dict(q=spec(1, 32, queries, dim), k=cache, v=cache) | options)


@pytest.mark.parametrize("assume", ASSUMED)
def test_real_models_get_the_plugins_kernel_for_every_op(assume):
    seen = set()
    for model in models.MODELS:
        for dtype in (torch.float16, torch.bfloat16):
            for tokens, keys, training in ((1, 4001, False), (2048, 2048, False), (2048, 2048, True)):
                for each in models.workloads(model, dtype, tokens, keys, training=training):
                    why = kc.explain(each.op, **each.specs, assume=assume)
                    assert why.chosen.backend == assume.partition(":")[0], why
                    assert why.call.needs_grad == training
                    seen.add(each.op)
    assert len(seen) == 11


def test_attention_goes_by_the_number_of_queries_and_by_what_torch_can_do():
    assert attention(1, 4096, causal=True) == "cuda/decode"
    assert attention(16, 4096, causal=True) == "cuda/decode"
    assert attention(512, 512, causal=True) == "cuda/sdpa"
    assert attention(512, 4096) == "cuda/sdpa"
    assert attention(512, 4096, causal=True) == "cuda/tiled"  # torch would align the first query with the first key
    for option in (dict(window=64), dict(softcap=30.0), dict(scale=-1.0), dict(mask=spec(512, dtype=torch.bool))):
        assert attention(512, 512, **option) == "cuda/tiled"
    assert attention(512, 512, dim=20) == "cuda/tiled"
    assert attention(512, 512, dim=512) == "cpu_ref/torch"


def test_attention_never_loses_a_gradient():
    assert attention(1, 64, q=spec(1, 32, 1, 128, requires_grad=True)) == "cuda/sdpa"
    assert attention(64, 64, q=spec(1, 32, 64, 128, requires_grad=True), window=8) == "cpu_ref/torch"


def test_quantized_linear_has_a_route_for_decoding_and_one_for_many_rows():
    weight = kc.QuantizedSpec((11_008, 4096), 4)
    routes = [chosen("quantized_linear", x=spec(rows, 1, 4096), weight=weight) for rows in (1, 4, 5, 512)]
    assert routes == ["cuda/decode", "cuda/decode", "cuda/tiled", "cuda/tiled"]


def test_the_vendors_library_is_no_fallback():
    with kc.use(strict=True):
        assert chosen("linear", x=spec(8, 64), weight=spec(32, 64)) == "cuda/cublas"
        assert chosen("linear", "rocm:gfx942", x=spec(8, 64), weight=spec(32, 64)) == "rocm/rocblas"


def test_a_float32_weight_beside_bfloat16_input_keeps_the_kernel():
    assert chosen("rms_norm", x=spec(8, 64), weight=spec(64, dtype=torch.float32)) == "cuda/triton"


def test_more_than_2_to_the_31_elements_are_taken_but_not_in_one_dimension():
    assert chosen("softmax", x=spec(2**16, 2**17)) == "cuda/triton"
    why = kc.explain("softmax", spec(2**31), assume="cuda:sm_90")
    assert why.chosen.backend == "cpu_ref"
    assert "longer than 2**29" in str(why)


def test_float64_is_left_to_the_reference():
    assert chosen("softmax", x=spec(8, 64, dtype=torch.float64)) == "cpu_ref/torch"


def test_cpu_calls_and_questions_import_no_triton_and_touch_no_driver(python):
    code = """
import sys, torch
touched = []
for name in ("is_available", "device_count", "current_device", "get_device_properties", "init"):
    setattr(torch.cuda, name, lambda *_, name=name: touched.append(name))
torch.version.cuda = "13.0"
import kernel_core as kc
x = torch.ones(2, 8)
kc.ops.rms_norm(x)
assert not {"triton", "kernel_core_triton"} & set(sys.modules)
assert {"kernel_core_cuda", "kernel_core_rocm"} <= set(sys.modules)
assert kc.explain("rms_norm", x, assume="cuda:sm_90").chosen.id == "cuda/triton"
assert kc.explain("rms_norm", x, assume="rocm:gfx942").chosen.id == "rocm/triton"
assert "triton" not in sys.modules
print(touched)
"""
    assert python("-c", code) == "[]\n"
