import json
from dataclasses import asdict

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(llama, checkpoint):
    return llama.load(checkpoint)


@pytest.fixture(scope="module")
def expected(llama, checkpoint, trained):
    """The prompt, and Transformers' greedy tokens with the logits of each step."""
    from transformers import AutoModelForCausalLM

    prompt = llama.chat_prompt(trained[1], "What is the capital of France?")
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    options = dict(max_new_tokens=20, do_sample=False, output_logits=True, return_dict_in_generate=True)
    generated = model.generate(torch.tensor([prompt]), **options)
    return prompt, generated.sequences[0, len(prompt) :].tolist(), generated.logits


@pytest.fixture
def tiny(llama):
    torch.manual_seed(0)
    return llama.Llama(llama.Config(50, 32, 48, 2, 4, 2, eos_token_id=-1))


@pytest.mark.parametrize("backends", [["cpu_ref"], ["cpu_simd", "cpu_ref"]], ids=lambda names: names[0])
def test_logits_and_greedy_text_are_transformers(llama, trained, expected, backends):
    (model, tokenizer), (prompt, tokens, logits) = trained, expected
    cache, start = model.new_cache(1, len(prompt) + len(tokens)), 0
    with torch.no_grad(), kc.use(only=backends), kc.trace() as trace:
        for fresh, wanted in zip([prompt, *([token] for token in tokens[:-1])], logits, strict=True):
            assert_close(model(torch.tensor([fresh]), cache, start), wanted, rtol=0, atol=5e-4)
            start += len(fresh)
        answer = list(llama.generate(model, prompt, 20))
    assert answer == [token for token in tokens if token != model.config.eos_token_id]
    assert "Paris" in tokenizer.decode(answer)
    assert {record.backend for record in trace.records if record.op == "add_rms_norm"} == {backends[0]}


def test_the_default_shapes_are_the_checkpoints(llama, trained):
    assert trained[0].config == llama.Config()


@torch.no_grad()
def test_a_batch_fed_in_pieces_gives_the_logits_of_each_whole_prompt(tiny):
    tokens, cache = torch.randint(50, (2, 9)), tiny.new_cache(2, 12)
    for layer in cache:
        layer.fill_(torch.nan)
    tiny(tokens[:, :4], cache)
    tiny(tokens[:, 4:5], cache, 4)
    whole = torch.cat([tiny(row[None], tiny.new_cache(1, 9)) for row in tokens])
    assert_close(tiny(tokens[:, 5:], cache, 5), whole)


def test_a_full_cache_and_an_empty_prompt_are_errors(llama, tiny):
    with pytest.raises(ValueError, match="5 tokens do not fit a cache of 4"):
        tiny(torch.tensor([[1]]), tiny.new_cache(1, 4), 4)
    with pytest.raises(ValueError, match="prompt is empty"):
        next(llama.generate(tiny, [], 3))


def test_a_model_with_its_own_head_is_refused(llama, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(asdict(llama.Config()) | {"tie_word_embeddings": False}))
    with pytest.raises(ValueError, match="own output head"):
        llama.load(tmp_path)


def test_the_decoder_compiles_whole_runs_native_kernels_and_obeys_a_later_scope(tiny):
    def logits(model):
        cache = tiny.new_cache(1, 12)
        prompt = model(torch.tensor([[3, 1, 4, 1, 5]]), cache, 0)
        return torch.cat([prompt, *(model(torch.tensor([[start]]), cache, start) for start in (5, 6, 7))])

    compiled = torch.compile(tiny, fullgraph=True, dynamic=True)
    with torch.no_grad():
        expected = logits(tiny)
        with kc.trace() as trace:
            assert_close(logits(compiled), expected)
        native = {record.op for record in trace.records if record.backend == "cpu_simd"}
        assert native >= {"add_rms_norm", "rope", "gated_activation"}
        with kc.use(only=["cpu_ref"]), kc.trace() as trace, torch.compiler.set_stance("fail_on_recompile"):
            assert_close(logits(compiled), expected)
    assert {record.backend for record in trace.records} == {"cpu_ref"}
