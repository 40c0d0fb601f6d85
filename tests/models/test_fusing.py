"""Which fused ops a layer runs is the selector's choice, for our composites and for an outsider's."""

import contextvars
import copy

import pytest
from torch import Tensor, nn
from torch.testing import assert_close

import kernel_core as kc

transformers = pytest.importorskip("transformers")
CLOSE = dict(rtol=1e-4, atol=1e-4)


def rms_norm(x, weight, eps):
    return nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


@pytest.mark.parametrize(
    "settings",
    [
        dict(kernels=kc.Kernel("rms_norm", rms_norm)),
        dict(prefer={"rms_norm": "cpu_ref"}),
        dict(prefer=["parts", "cpu_ref"]),
        dict(only="cpu_ref", strict=True),
    ],
)
def test_settings_for_the_ops_inside_a_block_are_obeyed(settings, build, ids, blocks):
    model = kc.kernelize(build())
    expected = model(ids).logits
    with kc.use(**settings), kc.trace() as trace:
        assert_close(model(ids).logits, expected, **CLOSE)
    (norms,) = [record for record in trace.records if record.op == "rms_norm"]
    assert (norms.backend, norms.calls) == ("scope" if "kernels" in settings else "cpu_ref", 5)


def test_a_plugin_that_outranks_the_blocks_backend_is_not_bypassed(build, ids, blocks, add_backend, traced):
    model = kc.kernelize(build())
    assert "gated_activation" not in traced(model, ids)[1]
    add_backend("acme", kc.Kernel("gated_activation", lambda gate, up: nn.functional.silu(gate) * up))
    calls = traced(model, ids)[1]
    assert (calls["attention_block"], calls["gated_activation"]) == (2, 2)


def test_a_block_that_no_kernel_takes_is_no_fallback(build, ids, add_backend):
    declining = [
        kc.Kernel(op, lambda **arguments: None, accepts=lambda call: "no") for op in ("attention_block", "mlp_block")
    ]
    add_backend("picky", *declining)
    model = kc.kernelize(build())
    with kc.use(only=["picky", "cpu_ref"]), kc.trace() as trace:
        model(ids)
    assert {record.backend for record in trace.records if record.op.endswith("block")} == {"parts"}
    assert not any(record.fallback for record in trace.records)


def test_a_skipped_layer_runs_its_own_code_among_the_blocks(build, batch, blocks):
    options = dict(max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    expected = build("mistral").generate(**batch, **options).logits
    model = kc.kernelize(build("mistral"), skip="layers.0")
    assert_close(model.generate(**batch, **options).logits, expected, **CLOSE)
    assert blocks.calls.count("mlp_block") == 4


@pytest.fixture
def fused(add_backend):
    """A backend that takes every composite of ours, so that a trace is the same whatever the CPU."""

    def kernel(op):
        return kc.Kernel(op, lambda **arguments: contextvars.Context().run(kc.get_kernel(op, "cpu_ref"), **arguments))

    names = (
        "attention_block",
        "mlp_block",
        "cached_attention",
        "norm_linear",
        "norm_qkv",
        "linear_add",
        "low_rank_add",
    )
    add_backend("fused", *map(kernel, names), priority=20)


def decoding_step(model, ids, traced):
    """The calls of its two layers and of its head, after a check of its logits."""
    stock = kc.restore(copy.deepcopy(model))
    out, calls = traced(model, ids[:, :1], past_key_values=model(ids).past_key_values)
    assert_close(out.logits, stock(ids[:, :1], past_key_values=stock(ids).past_key_values).logits, **CLOSE)
    return calls


SMALL = dict(cached_attention=2, linear=1)
STEPS = {
    "qwen3": dict(attention_block=2, mlp_block=2, rms_norm=1, linear=1),
    "Gemma3ForCausalLM": dict(norm_qkv=2, cached_attention=2, norm_linear=2, linear=5, rms_norm=5),
    "phi3": dict(SMALL, norm_linear=4, gated_activation=2, linear_add=4, rms_norm=1),
    "gpt2": dict(SMALL, norm_linear=4, linear_add=4, layer_norm=1),
    "GPTNeoXForCausalLM": dict(SMALL, norm_linear=4, linear_add=2, linear=3, layer_norm=1),
    "CohereForCausalLM": dict(SMALL, norm_qkv=2, norm_linear=2, linear_add=4, layer_norm=1),
    "GlmForCausalLM": dict(SMALL, norm_qkv=2, norm_linear=2, gated_activation=2, linear_add=4, rms_norm=1),
}


@pytest.mark.parametrize("family", STEPS)
def test_a_familys_decoding_step_takes_few_calls(family, build, ids, fused, traced):
    assert decoding_step(kc.kernelize(build(family)), ids, traced) == STEPS[family]


def test_an_adapter_that_is_added_after_kernelize_is_fused(build, ids, fused, traced):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_dropout=0.1)
    model = peft.get_peft_model(kc.kernelize(build()), config).eval()
    expected = dict(SMALL, norm_qkv=2, low_rank_add=4, linear_add=2, mlp_block=2, rms_norm=3)
    assert decoding_step(model, ids, traced) == expected
    with model.disable_adapter():
        assert_close(model(ids).logits, build()(ids).logits, **CLOSE)


@pytest.mark.parametrize("family", ["llama", "Gemma3ForCausalLM"])
def test_a_scoped_norm_unfuses_only_what_contains_it(family, build, ids, fused, traced):
    def norm(x, weight, eps, *, offset=0.0):
        return rms_norm(x, weight + offset, eps)

    model = kc.kernelize(build(family))
    with kc.use(kernels=kc.Kernel("rms_norm", norm)):
        calls = decoding_step(model, ids, traced)
    assert calls.pop("rms_norm") == sum("Norm" in type(each).__name__ for each in model.modules())
    rest = dict(linear_add=4) if family == "llama" else dict(linear=5)
    assert calls == dict(SMALL, norm_qkv=2, norm_linear=2) | rest


@kc.define_op("outsider::sandwich", composite=True)
def sandwich(x: Tensor, weight: Tensor, gain: Tensor, residual: Tensor, eps: float) -> Tensor:
    return residual + kc.ops.rms_norm(kc.ops.linear(x, weight), gain, eps, offset=1.0)


@kc.define_op("outsider::norm_linear", composite=True)
def norm_linear(x: Tensor, gain: Tensor, weight: Tensor, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    return kc.ops.linear(kc.ops.rms_norm(x, gain, eps, offset=offset), weight)


@kc.define_op("outsider::almost", composite=True)
def almost(x: Tensor, weight: Tensor, gain: Tensor, residual: Tensor, eps: float) -> Tensor:
    return residual + kc.ops.rms_norm(kc.ops.linear(x, weight), gain, eps, offset=0.999)


@kc.define_op("outsider::heads", composite=True)
def heads(x: Tensor, weight: Tensor, gain: Tensor, eps: float) -> Tensor:
    split = kc.ops.linear(x, weight).view(*x.shape[:-1], -1, gain.shape[0])
    return kc.ops.rms_norm(split, gain, eps).transpose(1, 2).contiguous()


@pytest.mark.parametrize(
    ("op", "family", "count"),
    [
        (sandwich, "Gemma3ForCausalLM", 4),
        (norm_linear, "Gemma3ForCausalLM", 10),
        (almost, "Gemma3ForCausalLM", None),
        (sandwich, "llama", None),
        (heads, "qwen3", 4),
    ],
)
def test_an_outsiders_composite_runs_wherever_a_stock_model_computes_it(
    op, family, count, build, ids, add_backend, traced
):
    def run(**arguments):
        return contextvars.Context().run(op, **arguments, backend="cpu_ref")

    model = kc.kernelize(build(family))
    assert op.op_name not in decoding_step(model, ids, traced)
    add_backend("outsider", kc.Kernel(op.op_name, run))
    assert decoding_step(model, ids, traced).get(op.op_name) == count
    assert (op.op_name in str(kc.report(model))) == bool(count)
