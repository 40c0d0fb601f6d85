import copy

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

transformers = pytest.importorskip("transformers")
CLOSE = dict(rtol=2e-4, atol=2e-4)
ENDS = list(range(3, 20))  # likely enough that the rows of a batch stop at different times


class Collect(transformers.generation.BaseStreamer):
    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen.append(value.tolist())

    def end(self):
        self.seen.append("end")


def both(model, **options):
    """Transformers' result and ours, from the same random state."""
    results = []
    for each in (model, kc.kernelize(copy.deepcopy(model))):
        torch.manual_seed(3)
        results.append(each.generate(**copy.deepcopy(options)))
    return results


OPTIONS = {
    "greedy": {},
    "sampling": dict(do_sample=True, temperature=1.5, top_k=20, top_p=0.9),
    "several samples": dict(do_sample=True, num_return_sequences=2),
    "rows that end apart": dict(eos_token_id=ENDS),
    "least new tokens": dict(eos_token_id=[*ENDS, 500], min_new_tokens=5),
    "least length": dict(eos_token_id=ENDS, min_length=12),
    "penalties": dict(repetition_penalty=1.5, no_repeat_ngram_size=2, bad_words_ids=[[7], [8, 9]]),
    "one token": dict(max_new_tokens=1),
    "allowed tokens": dict(prefix_allowed_tokens_fn=lambda row, ids: [10 + row, 20, 30]),
    "own criterion": dict(stopping_criteria=[lambda ids, scores: ids[:, -1] % 3 == 0]),
    "processor that writes in place": dict(logits_processor=[lambda ids, scores: scores.neg_()]),
    "guidance": dict(guidance_scale=2.0),
    "chunked prompt": dict(prefill_chunk_size=3),
    "no cache": dict(use_cache=False),
    "static cache": dict(cache_implementation="static"),
    "beams": dict(num_beams=3, num_return_sequences=2),
    "hidden states": dict(output_hidden_states=True),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_gives_what_transformers_gives(name, build, batch):
    options = dict(max_new_tokens=8, return_dict_in_generate=True, output_scores=True, output_logits=True)
    theirs, ours = both(build("qwen2"), **batch, **options | OPTIONS[name])
    assert type(ours) is type(theirs)
    assert ours.keys() == theirs.keys()
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close((ours.scores, ours.logits), (theirs.scores, theirs.logits), **CLOSE)
    if theirs.past_key_values is not None:
        assert type(ours.past_key_values) is type(theirs.past_key_values)
        assert ours.past_key_values.get_seq_length() == theirs.past_key_values.get_seq_length()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3"])
def test_a_generation_outgrows_its_buffer(family, build, batch, blocks):
    options = dict(max_new_tokens=70, min_new_tokens=70, return_dict_in_generate=True, output_logits=True)
    theirs, ours = both(build(family), **batch, **options)
    assert_close(ours.logits, theirs.logits, **CLOSE)
    assert blocks.calls.count("attention_block") == 2 * 69  # the prompt has a mask
    for mine, expected in zip(ours.past_key_values.layers, theirs.past_key_values.layers, strict=True):
        assert_close((mine.keys[0], mine.values[0]), (expected.keys[0], expected.values[0]), **CLOSE)


def test_rotary_tables_that_change_with_the_length_are_followed(build, ids):
    rotation = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = build(rope_parameters=rotation, max_position_embeddings=10)
    theirs, ours = both(model, input_ids=ids, max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
    assert_close(ours.logits, theirs.logits, **CLOSE)


def test_a_streamer_sees_the_same_calls(build, batch):
    model, streamers = build(), [Collect(), Collect()]
    model.generate(**batch, max_new_tokens=6, eos_token_id=ENDS, streamer=streamers[0])
    kc.kernelize(model).generate(**batch, max_new_tokens=6, eos_token_id=ENDS, streamer=streamers[1])
    assert streamers[1].seen == streamers[0].seen


def test_embeddings_a_config_object_and_an_assistant_work_as_before(build, ids):
    model = build()
    for options in (
        dict(inputs_embeds=model.get_input_embeddings()(ids), max_new_tokens=5),
        dict(inputs=ids, generation_config=transformers.GenerationConfig(max_new_tokens=5, num_beams=2)),
        dict(inputs=ids, max_new_tokens=5, assistant_model=kc.kernelize(build(num_hidden_layers=1))),
        dict(inputs=ids.repeat(1, 2), max_new_tokens=5, prompt_lookup_num_tokens=3),
        dict(max_new_tokens=5),
    ):
        assert torch.equal(*both(model, **options))


def test_a_conversation_continues_from_a_returned_cache(build, ids):
    def two_turns(model):
        first = model.generate(ids, max_new_tokens=3, return_dict_in_generate=True)
        longer = torch.cat((first.sequences, ids), dim=1)
        return model.generate(longer, past_key_values=first.past_key_values, max_new_tokens=4)

    model = build("mistral")
    expected = two_turns(model)
    assert torch.equal(two_turns(kc.kernelize(model)), expected)


def test_a_callback_that_changes_the_model_between_tokens_is_obeyed(build, batch):
    def run(model):
        def meddle(ids, scores):
            if ids.shape[1] == 9:
                handles.append(model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: -out))
            if ids.shape[1] == 11:
                handles.pop().remove()
                layer = model.model.layers[1].self_attn.o_proj
                layer.weight = torch.nn.Parameter(layer.weight * 3)
            return scores

        handles = []
        options = dict(max_new_tokens=7, return_dict_in_generate=True, output_logits=True)
        return model.generate(**batch, logits_processor=[meddle], **options).logits

    assert_close(run(kc.kernelize(build())), run(build()), **CLOSE)


def test_hooks_on_the_model_see_every_token(build, ids):
    model, seen = kc.kernelize(build()), []
    model.register_forward_hook(lambda module, args, out: seen.append(out.logits.shape))
    model.generate(ids, max_new_tokens=4, min_new_tokens=4)
    assert len(seen) == 4


def test_a_misspelt_option_gets_transformers_own_error(build, ids):
    with pytest.raises(ValueError, match="max_new_token"):
        kc.kernelize(build()).generate(ids, max_new_token=3)


def test_like_layers_get_only_kernels_that_accept_their_call(build, ids, add_backend):
    seen = []

    def kernel(name, **limits):
        def run(**arguments):
            seen.append((name, arguments["keys"].shape[2], isinstance(arguments["q_weight"], kc.QuantizedWeight)))
            return kc.ops.attention_block(**arguments, backend="cpu_ref")

        return kc.Kernel("attention_block", run, name=name, **limits)

    def even_and_dense(call):
        return call["keys"].shape[2] % 2 == 0 and isinstance(call["q_weight"], kc.TensorSpec)

    add_backend("acme", kernel("even", accepts=even_and_dense, priority=1), kernel("any"))
    model = kc.kernelize(build(num_hidden_layers=4), quantize="int8", skip=["0.self_attn.q_proj", "2.self_attn.q_proj"])
    model.generate(ids, max_new_tokens=5, min_new_tokens=5)
    lengths = [(length, packed) for length in range(8, 13) for packed in (False, True, False, True)]
    assert seen == [("any" if length % 2 or packed else "even", length, packed) for length, packed in lengths]


def test_a_trace_counts_every_layer_of_every_token(build, ids, blocks, traced):
    calls = traced(kc.kernelize(build()).generate, ids, max_new_tokens=4, min_new_tokens=4)[1]
    assert calls["attention_block"] == calls["mlp_block"] == 8


def test_a_loop_that_is_patched_into_transformers_runs(build, ids, monkeypatch):
    model = kc.kernelize(build())
    monkeypatch.setattr(transformers.GenerationMixin, "_sample", lambda *args, **kwargs: "patched")
    assert model.generate(ids, max_new_tokens=2) == "patched"


def test_a_config_object_may_ask_for_hidden_states(build, ids):
    config = transformers.GenerationConfig(max_new_tokens=2, return_dict_in_generate=True, output_hidden_states=True)
    theirs, ours = both(build(), inputs=ids, generation_config=config)
    assert_close(ours.hidden_states, theirs.hidden_states, **CLOSE)
