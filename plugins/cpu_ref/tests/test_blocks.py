"""The blocks beside Transformers' own decoder layers, and what their tolerance lets through."""

import pytest
import torch
from transformers import DynamicCache, Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3Model

import kernel_core as kc
from kernel_core.testing import assert_matches, samples


def test_two_blocks_are_a_transformers_layer_over_a_prompt_and_then_a_token():
    torch.manual_seed(0)
    sizes = dict(hidden_size=24, intermediate_size=40, num_attention_heads=4, num_key_value_heads=2, head_dim=8)
    model = Qwen3Model(Qwen3Config(vocab_size=9, num_hidden_layers=1, attention_bias=True, **sizes)).eval()
    for parameter in model.parameters():
        parameter.requires_grad_(False).normal_(0, 0.4)
    model.norm = torch.nn.Identity()
    layer, cache = model.layers[0], DynamicCache(config=model.config)
    attention, mlp = layer.self_attn, layer.mlp
    named = {
        f"{p}_{kind}": getattr(getattr(attention, f"{p}_proj"), kind) for p in "qkvo" for kind in ("weight", "bias")
    }
    named |= dict(q_norm=attention.q_norm.weight, k_norm=attention.k_norm.weight, backend="cpu_ref")
    keys, values = torch.full((2, 2, 2, 9, 8), torch.nan)

    for start, stop in ((0, 5), (5, 6)):
        x = torch.randn(2, stop - start, 24)
        expected = model(inputs_embeds=x, cache=cache).last_hidden_state
        cos, sin = (table[..., :4] for table in model.rotary_emb(x, torch.arange(start, stop)[None]))
        place = dict(keys=keys[:, :, :stop], values=values[:, :, :stop])
        x = kc.ops.attention_block(x, layer.input_layernorm.weight, cos=cos, sin=sin, **place, **named)
        weights = [each.weight for each in (layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
        torch.testing.assert_close(kc.ops.mlp_block(x, *weights, backend="cpu_ref"), expected)
        torch.testing.assert_close(place["keys"], cache.layers[0].keys)
        assert keys[:, :, stop:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("op", "sample", "mistake"),
    [
        ("attention_block", "Qwen2 biases", dict(k_bias=None)),
        ("attention_block", "Qwen3 head norms", dict(q_norm=None)),
        ("attention_block", "Mistral window", dict(window=6)),
        ("attention_block", "left padding", dict(mask=None)),
        ("mlp_block", "gelu", dict(activation="silu")),
    ],
)
def test_the_tolerance_refuses_a_mistaken_block_even_with_rounded_inputs(op, sample, mistake, dtype):
    found = [given for name, given in samples(op, dtype) if name.endswith(sample)]
    assert [given.get("quantize_input", False) for given in found] == [False, True]
    for given in found:
        with pytest.raises(AssertionError, match="values are wrong"):
            assert_matches(op, getattr(kc.ops, op)(**given | mistake, backend="cpu_ref"), **given)


def test_a_gradient_passes_through_the_cache_that_the_same_call_wrote():
    given = dict(samples("attention_block", torch.float64))["left padding"] | dict(mask=None)
    x, keys, values = (given.pop(name) for name in ("x", "keys", "values"))

    def block(x):
        return kc.ops.attention_block(x, keys=keys.clone(), values=values.clone(), **given)

    assert torch.autograd.gradcheck(block, x.requires_grad_(), fast_mode=True)


def test_an_expanded_cache_is_refused():
    given = dict(samples("attention_block"))["a prompt after a cache"]
    with pytest.raises(kc.ArgumentError, match=r"'values'.*an expanded tensor"):
        kc.ops.attention_block(**given | dict(values=given["values"][:1].expand_as(given["keys"])))
