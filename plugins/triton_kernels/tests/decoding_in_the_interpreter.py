"""Decoding on the GPU kernels. Run by test_interpreted.py in a process of its own."""

import copy
import re
from collections import Counter
from functools import partial

import pytest
import torch
from gpu_check import cards, interpreter
from kernel_core_triton import _failures, _guard, declare_kernels
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import kernel_core as kc
from kernel_core.testing import assert_matches

interpreter.start()
GPU = cards.register_on_the_cpu("sm_90")
SIZES = dict(
    vocab_size=96, hidden_size=32, num_attention_heads=4, num_hidden_layers=2, pad_token_id=0, eos_token_id=None
)
GATED = dict(num_key_value_heads=2, head_dim=8, intermediate_size=64)
FAMILIES = {
    "llama": GATED,
    "gemma": GATED,
    "gpt2": dict(bos_token_id=1),
    "qwen3": GATED,
    "mistral": GATED | dict(sliding_window=4),
    "gemma2": GATED | dict(sliding_window=4, attn_implementation="eager"),
}


@pytest.fixture(autouse=True)
def _on_the_card(monkeypatch):
    monkeypatch.setenv(_failures.VARIABLE, "debug")
    torch.manual_seed(0)
    with kc.use(only=[GPU, "cpu_ref"], strict=True), torch.no_grad():
        yield


@pytest.fixture
def drafts(monkeypatch):
    """Those that become plans."""
    made, plan_for = [], _guard.plan_for
    monkeypatch.setattr(_guard, "plan_for", lambda draft, *rest: made.append(draft) or plan_for(draft, *rest))
    return made


def pair(family, quantize=None):
    """The stock model, and a kernelized one with the same values."""
    config = AutoConfig.for_model(family, **SIZES | FAMILIES[family], initializer_range=0.2, tie_word_embeddings=False)
    stock = AutoModelForCausalLM.from_config(config).eval()
    kc.kernelize(ours := copy.deepcopy(stock), quantize=quantize)
    for name, parameter in ours.named_parameters():
        stock.get_parameter(name).copy_(parameter.float())
    return stock, ours


def same_generation(stock, ours, tokens, **options):
    """Gives the kernels that ran."""
    options |= dict(attention_mask=(tokens != 0).long(), max_new_tokens=4, do_sample=False, disable_compile=True)
    options |= dict(output_logits=True, return_dict_in_generate=True)
    with kc.trace() as trace:
        found = ours.generate(tokens, **options)
    torch.testing.assert_close(found.logits, stock.generate(tokens, **options).logits, rtol=1e-4, atol=1e-4)
    return {f"{each.op}/{each.name}" for each in trace.records if each.backend == GPU}


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_generates_as_the_stock_one_does_alone_and_in_a_padded_batch(family, quantize):
    stock, ours = pair(family, quantize)
    tokens, product = torch.randint(2, 96, (2, 6)), "decode" if quantize else "cublas"
    ran = same_generation(stock, ours, tokens[:1])
    tokens[0, :2] = 0
    ran |= same_generation(stock, ours, tokens)
    assert ran & {f"mlp_block/{product}", f"norm_linear/{product}"}, ran
    assert ran & {f"attention_block/{product}_split", "cached_attention/decode", "attention/decode"}, ran


def test_the_dense_kernels_serve_a_model_when_they_are_preferred():
    with kc.use(prefer=[f"{GPU}/dense_sdpa", f"{GPU}/dense"]):
        assert {"attention_block/dense_sdpa", "mlp_block/dense"} <= same_generation(
            *pair("llama"), torch.tensor([[5, 6]])
        )
        assert {"norm_linear/dense", "linear_add/dense"} <= same_generation(*pair("gpt2"), torch.tensor([[5, 6]]))


def test_a_static_cache_needs_no_new_plan_for_a_new_token(drafts):
    stock, ours = pair("llama")
    assert "attention/decode" in same_generation(stock, ours, torch.tensor([[5, 6, 7]]), cache_implementation="static")
    attending = [each for each in drafts if each.launches and each.launches[0].kernel.fn.__name__ == "attend"]
    assert len(attending) == 1


def test_one_launch_reads_each_length_on_the_device_and_nothing_beyond(drafts):
    q, (k, v) = torch.randn(1, 2, 1, 16), torch.full((2, 1, 1, 2560, 16), torch.nan)
    mask = torch.zeros(2560, dtype=torch.bool)
    for length in (1, 64, 65, 700, 2049, 2560):
        k[:, :, :length], v[:, :, :length], mask[:length] = *torch.randn(2, length, 16), True
        assert_matches("attention", kc.ops.attention(q, k, v, mask), q, k[:, :, :length], v[:, :, :length])
    assert len(drafts) == 1


def test_the_splits_share_the_keys_in_use_and_not_the_capacity(drafts, monkeypatch):
    from kernel_core_triton._kernels import attention

    blocks, finite_or_zero = [], attention.finite_or_zero
    program = lambda: attention.tl.program_id(0).handle.data.item()  # noqa: E731
    counting = lambda peak: blocks.append(program()) or finite_or_zero(peak)  # noqa: E731
    monkeypatch.setattr(attention, "finite_or_zero", counting)
    k = torch.randn(1, 1, 2048, 16).half()
    kc.ops.attention(k[:, :, :1], k, k, torch.arange(2048) < 512)
    assert [each.programs for each in drafts[0].launches] == [8, 1]
    assert sorted(blocks[:-1]) == list(range(8))  # one block of 64 keys each, and then the join


def test_a_samples_result_does_not_depend_on_its_batch():
    q, k, v = torch.randn(20, 8, 1, 16).half(), *torch.randn(2, 20, 8, 520, 16).half()
    alone, together = (kc.ops.attention(q[:n], k[:n], v[:n], backend=f"{GPU}/decode") for n in (1, 20))
    assert torch.equal(alone, together[:1])
    x, weight = torch.randn(4, 4200), kc.quantize(torch.randn(40, 4200), 4)
    assert torch.equal(kc.ops.quantized_linear(x[:1], weight), kc.ops.quantized_linear(x, weight)[:1])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("arch", ["sm_90", "sm_100", "gfx942"])
def test_a_square_weight_of_4096_gives_each_processor_three_programs_or_more(arch, rows, bits):
    from kernel_core_triton._buffers import Buffer, Codes
    from kernel_core_triton._draft import drafted
    from kernel_core_triton._kernels import projections, quantized_linear

    target, part = cards.target_for(arch), Buffer("", (), (), torch.uint8)
    given = dict(
        x=Buffer("x", (rows, 4096), (4096, 1), torch.bfloat16), weight=Codes(part, part, (4096, 4096), bits, 32)
    )
    launcher = projections.quantized_linear if rows == 1 else quantized_linear.tiled
    product, _ = drafted(launcher, target, given | dict(bias=None, quantize_input=False)).launches
    assert product.programs >= 3 * target.processors


def test_the_check_on_first_use_sees_a_cache_that_was_not_written(monkeypatch):
    from kernel_core_triton._kernels import composites

    def forgetful(draft, keys, values, **rest):
        return turned_queries(draft, keys=draft.new_like(keys), values=draft.new_like(values), **rest)

    turned_queries = composites.turned_queries
    monkeypatch.setattr(composites, "turned_queries", forgetful)
    monkeypatch.setenv(_failures.VARIABLE, "1")
    q, cache = torch.randn(1, 2, 1, 16).bfloat16(), torch.randn(2, 1, 2, 9, 16).bfloat16()
    kernel = declare_kernels("cached_attention", lambda _: cards.target_for(GPU), "blas", {})[0]
    with pytest.warns(kc.PluginWarning), pytest.raises(kc.KernelUnavailable, match=r"disagreed.*keys"):
        kernel.fn(q, q, q, *cache)


def torchs_work(call):
    """How often torch computes with, or copies, a tensor."""
    call()
    with torch.profiler.profile() as profile:
        call()
    return Counter(
        each.name for each in profile.events() if re.search("copy_|where|native_layer_norm|addmm", each.name)
    )


@pytest.mark.parametrize("padded", [False, True])
def test_an_encoder_makes_no_more_work_for_the_device_than_the_stock_one(padded):
    config = AutoConfig.for_model("bert", **SIZES, intermediate_size=64)
    stock = AutoModel.from_config(config, add_pooling_layer=False).eval()
    kc.kernelize(ours := copy.deepcopy(stock))
    tokens = torch.randint(2, 96, (4, 40))
    tokens[0, 30:] *= not padded
    theirs, mine = (torchs_work(partial(each, tokens, attention_mask=tokens != 0)) for each in (stock, ours))
    assert mine <= theirs
    torch.testing.assert_close(ours(tokens, tokens != 0)[0], stock(tokens, tokens != 0)[0])


def test_under_autocast_a_weight_is_cast_once_as_in_the_stock_model():
    stock, ours = pair("llama")
    with torch.autocast("cpu"), kc.trace() as trace:
        found, expected = (each(torch.tensor([[5]])).logits for each in (ours, stock))
    assert "linear" not in {each.op for each in trace.records}
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.1)
