import copy

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

LLAMAS = ["llama", "mistral", "qwen2", "qwen3"]
GATED = {"rms_norm", "gated_activation", "attention", "linear"}
PLAIN = {"layer_norm", "attention", "linear"}
OPS = {
    **dict.fromkeys([*LLAMAS, "gemma", "gemma2", "phi3"], GATED | {"rope"}),
    **dict.fromkeys(["gpt2", "bert", "vit"], PLAIN),
    "t5": GATED,
}
CLOSE = dict(rtol=1e-4, atol=1e-4)


def inputs_for(family, batch):
    if family == "vit":
        return dict(pixel_values=torch.randn(3, 3, 16, 16)), slice(None)
    if family == "t5":
        return batch | dict(decoder_input_ids=batch["input_ids"][:, -5:]), slice(None)
    return batch, batch["attention_mask"].bool()


@pytest.mark.parametrize("family", OPS)
def test_a_family_keeps_its_logits_and_runs_on_ops(family, build, batch, traced):
    model = build(family)
    padded, real = inputs_for(family, batch)
    single = {name: value[:1] for name, value in padded.items() if name != "attention_mask"}
    expected = model(**padded).logits, model(**single).logits
    assert kc.kernelize(model) is model
    assert_close(model(**padded).logits[real], expected[0][real], **CLOSE)
    assert_close(model(**single).logits, expected[1], **CLOSE)

    with kc.use(only="cpu_ref"):  # which has no fused kernel
        out, calls = traced(model, **padded)
    assert_close(out.logits[real], expected[0][real], **CLOSE)
    assert set(calls) == OPS[family]
    names = [type(module).__name__ for module in model.modules()]
    assert calls.get("rms_norm", 0) + calls.get("layer_norm", 0) == sum(name.endswith("Norm") for name in names)
    assert calls["attention"] == (6 if family == "t5" else 2)
    assert calls.get("gated_activation") == (4 if family == "t5" else 2 if "gated_activation" in OPS[family] else None)


@pytest.mark.parametrize("family", LLAMAS)
def test_llama_and_its_kin_run_a_layer_as_two_blocks(family, build, ids, blocks, traced):
    model = build(family)
    expected = model(ids[:, :3]).logits
    out, calls = traced(kc.kernelize(model), ids[:, :3])
    assert calls == {"attention_block": 2, "mlp_block": 2, "rms_norm": 1, "linear": 1}
    assert_close(out.logits, expected, **CLOSE)


@pytest.mark.parametrize("family", ["gemma2", "phi3", "gpt2", "t5"])
def test_other_families_generate_the_same_tokens(family, build, batch):
    model = build(family)
    expected = model.generate(**batch, max_new_tokens=6)
    assert torch.equal(kc.kernelize(model).generate(**batch, max_new_tokens=6), expected)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5"])
def test_eager_attention_runs_on_the_op_until_its_weights_are_wanted(family, build, batch, traced):
    model = build(family, attn_implementation="eager")
    inputs, real = inputs_for(family, batch)
    expected = model(**inputs, output_attentions=True)
    out, calls = traced(kc.kernelize(model), **inputs, output_hidden_states=True)
    assert {"attention", "cached_attention"} & calls.keys()
    assert_close(out.logits[real], expected.logits[real], **CLOSE)
    name = "cross_attentions" if family == "t5" else "attentions"
    assert_close(model(**inputs, output_attentions=True)[name], expected[name], **CLOSE)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "t5"])
def test_a_model_in_half_precision_stays_as_close_to_float32_as_it_was(family, build, batch):
    model = build(family)
    inputs, real = inputs_for(family, batch)
    exact = model(**inputs).logits[real]
    before = model.bfloat16()(**inputs).logits[real]
    after = kc.kernelize(model)(**inputs).logits[real]
    assert after.dtype == torch.bfloat16
    assert (after - exact).norm() < 1.5 * (before - exact).norm()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("GraniteForCausalLM", dict(residual_multiplier=0.9, attention_multiplier=0.25, logits_scaling=4.0)),
        ("OlmoForCausalLM", dict(clip_qkv=0.8)),
        ("SmolLM3ForCausalLM", dict(no_rope_layers=[1, 0])),
        ("HeliumForCausalLM", {}),
        ("NemotronForCausalLM", {}),
        ("GptOssForCausalLM", dict(num_local_experts=4, sliding_window=4)),
        ("LlamaForCausalLM", dict(hidden_act="relu")),
        ("LlamaForCausalLM", dict(mlp_bias=True, attention_bias=True)),
        ("GPT2LMHeadModel", dict(scale_attn_by_inverse_layer_idx=True)),
    ],
)
def test_a_family_that_differs_in_a_detail_keeps_it(name, changes, build, batch):
    model = build(name, **changes)
    expected, real = model(**batch).logits, batch["attention_mask"].bool()
    assert_close(kc.kernelize(model)(**batch).logits[real], expected[real], **CLOSE)
    assert any(each.detail.startswith("replayed as") for each in kc.report(model).replaced)


def test_a_users_attention_function_still_runs_and_gets_its_mask(build, batch):
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    masks = []

    def halved(module, q, k, v, mask, **options):
        masks.append(mask)
        return sdpa_attention_forward(module, q, k, v / 2, mask, **options)

    AttentionInterface.register("halved", halved)
    AttentionMaskInterface.register("halved", sdpa_mask)
    model = build()
    early = kc.kernelize(copy.deepcopy(model))
    for each in (model, early):
        each.set_attn_implementation("halved")
    expected = model(**batch).logits
    for each in (kc.kernelize(model), early):
        masks.clear()
        assert_close(each(**batch).logits, expected, **CLOSE)
        assert [mask.shape for mask in masks] == [(3, 1, 8, 8)] * 2
    assert "halved changes a list" in str(kc.report(model))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_static_caches_prefill_aligns_the_first_query_with_the_first_key(family, build, ids, traced):
    from transformers import StaticCache

    model = build(family)
    expected = model(ids).logits
    cache = StaticCache(model.config, max_cache_len=32)
    out, calls = traced(kc.kernelize(model), ids, past_key_values=cache)
    assert calls["attention"] == 2
    assert_close(out.logits, expected, **CLOSE)
