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
    assert len(seen) == 18


def test_attention_goes_to_torch_wherever_torch_takes_it():
    assert attention(1, 4096, causal=True) == attention(512, 512, causal=True) == attention(512, 4096) == "cuda/sdpa"
    assert attention(512, 512, mask=spec(512, dtype=torch.bool)) == attention(64, 64, window=64) == "cuda/sdpa"
    # Torch would align the first query with the first key.
    assert [attention(queries, 4096, causal=True) for queries in (16, 512)] == ["cuda/decode", "cuda/tiled"]
    assert attention(1, 4096, mask=spec(4096, dtype=torch.bool)) == "cuda/decode"
    for option in (dict(window=64), dict(softcap=30.0), dict(scale=-1.0), dict(dim=20)):
        assert attention(512, 512, **option) == "cuda/tiled"
    assert attention(512, 512, dim=512) == attention(64, 64, dim=192, v=spec(1, 8, 64, 128)) == "cuda/sdpa"


@pytest.mark.parametrize("queries", [1, 64])
def test_training_attention_is_torchs_fused_one_unless_it_has_a_soft_cap(queries):
    q = spec(1, 32, queries, 128, requires_grad=True)
    for options in (
        {},
        dict(window=8),
        dict(causal=True),
        dict(mask=spec(100, dtype=torch.bool)),
        dict(mask=spec(100)),
    ):
        assert attention(queries, 100, q=q, **options) == "cuda/sdpa"
    assert attention(queries, 100, q=q, softcap=30.0) == "cpu_ref/torch"


def decoding(assume="cuda:sm_90", rows=1):
    """The kernel for each call of a decoding step."""
    steps = models.workloads(models.LLAMA_3, torch.bfloat16, 1, 4001)
    batched = lambda specs: {n: spec(rows, 1, v.shape[2]) if n in ("x", "residual") else v for n, v in specs.items()}  # noqa: E731
    return {
        each.label: chosen(each.op, assume, **each.specs if rows == 1 else batched(each.specs)).partition("/")[2]
        for each in steps
        if rows == 1 or each.op in ("norm_qkv", "mlp_block")
    }


def test_torchs_tuned_kernels_go_first_and_ours_serve_where_it_has_none():
    found = decoding()
    assert {found[each] for each in ("rms_norm", "layer_norm", "softmax")} == {"torch"}
    assert {found[each] for each in ("add_rms_norm", "gated_activation", "rope", "cross_entropy")} == {"triton"}
    for op in ("norm_qkv", "norm_linear", "linear_add", "mlp_block"):
        assert (found[f"{op} dense"], found[f"{op} int4"]) == ("cublas", "decode")
    assert (found["attention_block dense"], found["attention_block int4"]) == ("cublas_sdpa", "decode_sdpa")
    assert chosen("rms_norm", x=spec(8, 64), weight=spec(64), offset=1.0) == "cuda/triton"
    assert (
        chosen("cross_entropy", logits=spec(8, 64, dtype=torch.float32), target=spec(8, dtype=torch.long))
        == "cuda/torch"
    )


def test_fused_ops_serve_batches_and_leave_prompts_to_their_parts():
    assert list(decoding(rows=32).values()) == ["cublas", "cublas", "tiled", "tiled"]
    assert set(decoding(rows=65).values()) == {""}


def test_a_recorded_run_moves_only_its_kernels_ahead_and_only_on_its_architecture(python):
    code = """
import torch, kernel_core as kc
from kernel_core_cuda._targets import RUN_ON_HARDWARE
RUN_ON_HARDWARE["sm_90"] = {"rms_norm/triton", "norm_linear/dense"}
x, weight = kc.TensorSpec((1, 64)), kc.TensorSpec((8, 64))
for arch in ("sm_90", "sm_80"):
    for op, *args in (("rms_norm", x), ("layer_norm", x), ("norm_linear", x, weight)):
        print(kc.explain(op, *args, assume=f"cuda:{arch}").chosen.id)
"""
    names = ["triton_timed", "torch", "dense_timed", "torch", "torch", "cublas"]
    assert python("-c", code).split() == [f"cuda/{each}" for each in names]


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
    assert chosen("gated_activation", gate=spec(2**16, 2**17), up=spec(2**16, 2**17)) == "cuda/triton"
    why = kc.explain("gated_activation", spec(2**31), spec(2**31), assume="cuda:sm_90")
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
assert kc.explain("add_rms_norm", x, x, assume="cuda:sm_90").chosen.id == "cuda/triton"
assert kc.explain("add_rms_norm", x, x, assume="rocm:gfx942").chosen.id == "rocm/triton"
assert "triton" not in sys.modules
print(touched)
"""
    assert python("-c", code) == "[]\n"
